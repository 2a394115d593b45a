"""Attention nodes for ggml, and their results in float64."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import kvx
import numpy as np

from support.attention import alibi_slopes, attention
from support.model import normal
from support.tolerances import tolerance

FORMATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "q8_0": "q8_0", "q4_0": "q4_0"}
CELLS = 768


def causal(queries, length=600, window=CELLS):
    """The mask of one sequence, in a cache whose later cells are empty."""
    ages = np.arange(length - queries, length)[:, None] - np.arange(CELLS)
    return np.where((ages >= 0) & (ages < window), 0, -np.inf)


def distances(queries, length=600):
    return causal(queries) - np.abs(np.arange(length - queries, length)[:, None] - np.arange(CELLS))


def shared_cache(sequences, queries_each):
    """Each sequence has its prompt in one run of cells, and its later tokens among the others'."""
    owners = np.concatenate([np.repeat(range(sequences), 640 // sequences), np.arange(128)])
    askers = np.repeat(range(sequences), queries_each)
    return np.where(owners % sequences == askers[:, None], 0, -np.inf)


def every_fifth(mask):
    return np.where(np.arange(CELLS) % 5 == 1, mask, -np.inf)


def noise(*shape):
    terms = normal(7, *shape, CELLS)
    return np.where(terms > -0.5, terms, -np.inf)


@dataclass
class Case:
    mask: np.ndarray | None  # [(streams, (heads,)) queries, columns]
    types: tuple[str, str] = ("f16", "f16")
    queries: int = 1  # if there is no mask
    streams: int = 1
    dims: tuple[int, int] = (64, 64)
    heads: tuple[int, int] = (6, 2)
    alibi: float = 0
    softcap: float = 0
    sinks: np.ndarray | None = None
    rows: np.ndarray | None = None
    next_mask: np.ndarray | None = None
    threads: int = 2
    values: list = field(init=False, default_factory=list)

    def __post_init__(self):
        if self.mask is not None:
            self.queries = self.mask.shape[-2]
        self.q = normal(0, self.streams, self.queries, self.heads[0], self.dims[0])

    def for_driver(self):
        pools, self.values = {}, []
        for seed, (name, kind, dim) in enumerate(zip("kv", self.types, self.dims, strict=True)):
            shape = self.streams if self.rows is None else 1, CELLS, self.heads[1], dim
            gguf_type = gguf.GGMLQuantizationType[kind.upper()]
            codes = gguf.quantize(normal(seed + 1, *shape), gguf_type).view("u1")
            self.values.append(gguf.dequantize(codes, gguf_type).copy())
            if self.mask is not None and self.rows is None and self.next_mask is None:
                hidden = (self.mask == -np.inf).reshape(-1, CELLS).all(0)
                codes[:, hidden] = 0xFF  # An empty cell may hold anything, such as NaN.
            pools[name] = kind, codes, dim
        names = "q", "alibi", "softcap", "sinks", "rows", "threads"
        masks = {name: _padded(getattr(self, name)) for name in ("mask", "next_mask")}
        return {"scale": 0.15, **pools, **masks, **{name: getattr(self, name) for name in names}}

    def expected(self):
        return np.stack([self._expected_of(stream) for stream in range(self.streams)])

    def _expected_of(self, stream):
        if self.rows is None:
            k, v = (pool[stream] for pool in self.values)
        else:
            k, v = (pool[0, self.rows[stream]] for pool in self.values)
        mask = self.mask if self.next_mask is None else self.next_mask
        if mask is not None:
            mask = _padded(mask)[..., : self.queries, :].astype("d")
            mask = mask[stream % len(mask)]
        if self.alibi:
            mask = mask * alibi_slopes(self.heads[0], self.alibi)[:, None, None]
        options = {"softcap": self.softcap or None, "sink_logits": self.sinks}
        return attention(self.q[stream], k, v, False, 0.15, mask, **options)[0]

    def check(self, result):
        expected, allowed = self.expected(), tolerance(FORMATS[self.types[0]])
        actual = np.frombuffer(result, "f").reshape(expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=allowed, atol=allowed)


def _padded(mask):
    """Returns four axes in float16, with the queries padded to 64 as older releases want them."""
    if mask is None:
        return None
    mask = mask[:, None] if mask.ndim == 3 else mask.reshape((1, 1, *mask.shape)[-4:])
    padding = [(0, 0), (0, 0), (0, -mask.shape[2] % 64), (0, 0)]
    return np.pad(mask, padding).astype("f2")


def _listed_rows(change=lambda mask: mask):
    rows = np.stack([np.random.default_rng(seed).permutation(CELLS) for seed in range(3)])
    mask = np.stack([change(causal(2, length)) for length in (700, 30, 2)])
    return Case(mask, streams=3, rows=np.where(mask[:, -1] == 0, rows, -1).astype("i4"))


SINKS = np.array([0, 9, -3, 1, 2, 5], "f")
CASES = {
    **{
        f"{kind}, {queries} queries": Case(causal(queries), (kind, kind))
        for kind in FORMATS
        for queries in (1, 70)
    },
    "two types and sizes": Case(causal(3), ("q8_0", "f16"), dims=(96, 40)),
    "latent attention's sizes": Case(causal(1), dims=(576, 512), heads=(16, 1)),
    "no mask": Case(None, queries=33, streams=2, heads=(3, 3)),
    "the first prompt": Case(causal(700, 700), threads=3),
    "a window": Case(causal(500, window=40), softcap=2, sinks=SINKS),
    "a window of one": Case(causal(1, window=1)),
    "nothing to see": Case(np.full((2, CELLS), -np.inf), sinks=SINKS),
    "one query that sees nothing": Case(np.vstack([causal(2), np.full(CELLS, -np.inf)])),
    "alibi": Case(distances(1), alibi=8),
    "alibi in prefill": Case(distances(40), ("q4_0", "q4_0"), alibi=8, softcap=5),
    "sequences in one cache": Case(shared_cache(16, 1), threads=3),
    "their prompts": Case(shared_cache(2, 50), threads=1),
    "streams": Case(np.stack([causal(2, n) for n in (768, 2, 300, 90, 91, 92, 93, 9)]), streams=8),
    "streams with one mask": Case(noise(5), streams=3, threads=5),
    "a mask for each head": Case(noise(2, 6, 9), streams=2, alibi=4),
    "a mask that changes": Case(causal(4, 100), next_mask=causal(4, 700, window=300)),
    "every fifth cell": Case(every_fifth(causal(1))),
    "every fifth cell in prefill": Case(every_fifth(distances(40)), ("q8_0", "q8_0"), alibi=8),
    "every fifth row of a list": _listed_rows(every_fifth),
    "a list of rows": _listed_rows(),
}


def run_cases(folder, cases, precision="exact", env=os.environ):
    """Returns each case's (status, result, served nodes), and what the process printed."""
    driver = Path(__file__).with_name("ggml_driver.py")
    done = subprocess.run(
        [sys.executable, "-I", driver, folder, kvx.get_plugin("ggml")],
        input=pickle.dumps([case.for_driver() for case in cases]),
        capture_output=True,
        timeout=300,
        env={**env, "KVX_PRECISION": precision},
    )
    assert done.returncode == 0, done.stderr.decode()
    said = [line for line in done.stderr.decode().splitlines() if line.startswith("kvx")]
    return pickle.loads(done.stdout), said


def check_served(case, outcome):
    status, result, served = outcome
    assert (status, served) == (0, 1 if case.next_mask is None else 2)
    case.check(result)
