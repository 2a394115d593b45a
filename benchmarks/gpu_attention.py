"""Attention on an NVIDIA GPU, against each of torch's fused kernels and FlashInfer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import kvx
import torch
from gpu_timing import Work, as_graph, check, race, random_tensor, read_bandwidth
from kvx._bench.formats import bits_per_value
from kvx._bench.machine import installed
from kvx._bench.tables import print_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

FORMATS = ["float16", "int8", "fp8", "kv4"]
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# A decoding turn goes through as many layers as make this in float16, so no cache holds them.
COLD_BYTES = 2 << 30
MOST_LAYERS = 128


@dataclass(frozen=True)
class Shape:
    title: str
    lengths: tuple[int, ...]
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    is_masked: bool = False
    """Whether a mask over all tokens hides each sequence's first tenth, as for left padding."""

    @property
    def values(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.dim


DECODING = [
    Shape("2K", (2048,)),
    Shape("8K", (8192,)),
    Shape("32K", (32768,)),
    Shape("128K", (131072,)),
    Shape("32K, masked", (32768,), is_masked=True),
    Shape("32K, 64 query heads", (32768,), heads=64),
    Shape("32K, size 64", (32768,), dim=64),
    Shape("32K, size 256", (32768,), heads=16, dim=256),
    Shape("8 of 32K", (32768,) * 8),
    Shape("64 of 2K", (2048,) * 64),
    Shape("32 ragged, 32K down to 1K", tuple(32768 // i for i in range(1, 33))),
]
PREFILL = [
    Shape("1K", (1024,), 1024),
    Shape("8K", (8192,), 8192),
    Shape("8K, size 64", (8192,), 8192, dim=64),
    Shape("8K, size 256", (8192,), 8192, heads=16, dim=256),
    Shape("512 after 32K", (32768,), 512),
    Shape("512 after 32K, masked", (32768,), 512, is_masked=True),
]


class Problem:
    """Tensors as [sequences, tokens, heads, dim]. The sequences end together, as in torch."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        rows, longest = len(shape.lengths), max(shape.lengths)
        self.layers = 1
        if shape.queries == 1:
            self.layers = min(math.ceil(COLD_BYTES / 2 / shape.values), MOST_LAYERS)
        self.q = random_tensor(rows, shape.queries, shape.heads, shape.dim)
        self.k, self.v = random_tensor(2, rows, longest, shape.kv_heads, shape.dim)
        self.seen = [n - n // 10 if shape.is_masked else n for n in shape.lengths]
        self.mask = None
        if min(self.seen) < longest:
            columns = torch.arange(longest, device="cuda")
            firsts = longest - torch.tensor(self.seen, device="cuda")
            causal = columns <= columns[-shape.queries :, None]
            self.mask = causal & (columns >= firsts[:, None, None, None])

    def check(self, name: str, bits: float, out: torch.Tensor) -> None:
        seen = slice(-self.seen[-1], None)
        check(name, bits, out[-1, -1], self.q[-1, -1], self.k[-1, seen], self.v[-1, seen])

    def filled_batch(self, format: str, precision: str | None, left_out: int = 0) -> kvx.Batch:
        shape = self.shape
        options = {"format": format, "precision": precision, "device": "cuda"}
        cache = kvx.Cache(self.layers, shape.kv_heads, shape.dim, **options)
        batch = cache.batch(cache.sequence() for _ in shape.lengths)
        for seq, k, v, length in zip(batch, self.k, self.v, shape.lengths, strict=True):
            tokens = slice(-length, -left_out or None)
            for layer in range(self.layers):
                seq.append(layer, k[tokens], v[tokens])
        return batch

    def with_kvx(self, format: str, precision: str | None) -> Work:
        """As a model does, it appends the queries' own tokens after the others."""
        queries = self.shape.queries
        batch = self.filled_batch(format, precision, left_out=queries)
        mask = self.mask if self.shape.is_masked else None
        for layer in range(self.layers):
            out = batch.attend(
                layer, self.q, k=self.k[:, -queries:], v=self.v[:, -queries:], mask=mask
            )
        self.check(f"kvx {format}", bits_per_value(format, self.shape.dim), out)
        return lambda: [batch.attend(i, self.q, mask=mask, out=out) for i in range(self.layers)]

    def with_kvx_graph(self, format: str, *, stores: bool = False) -> Work:
        batch = self.filled_batch(format, None, left_out=1)
        plan = kvx.cuda.Plan(batch, query_heads=self.shape.heads, max_tokens=self.k.shape[1])
        out = torch.empty_like(self.q)
        mask = self.mask if self.shape.is_masked else None
        token = {"k": self.k[:, -1:], "v": self.v[:, -1:]}

        def run(**tensors: torch.Tensor) -> None:
            for layer in range(self.layers):
                plan.run(layer, self.q, mask=mask, out=out, **tensors)

        plan.advance()
        run(**token)
        replay = as_graph(partial(run, **token) if stores else run)
        out.zero_()
        replay()
        self.check(f"kvx {format}", bits_per_value(format, self.shape.dim), out)
        return replay

    def with_torch(self) -> Iterator[tuple[str, Work]]:
        """Each fused kernel that takes the problem, in each way that it takes the heads."""
        shape = self.shape
        copies = [
            [x.transpose(1, 2).contiguous() for x in (self.k, self.v)] for _ in range(self.layers)
        ]
        mask = self.mask
        if mask is not None:  # torch would make this of a boolean mask in each call
            mask = torch.zeros_like(mask, dtype=self.q.dtype).masked_fill(~mask, -math.inf)
        options = {"attn_mask": mask, "enable_gqa": True}
        if mask is None and shape.queries == shape.lengths[0]:
            options["is_causal"] = True
        elif mask is None and shape.queries > 1:
            options["attn_mask"] = causal_lower_right(shape.queries, shape.lengths[0])
        ways = {"": self.q.transpose(1, 2)}
        if shape.queries == 1:
            ways[" on rows"] = self.q.view(len(self.q), shape.kv_heads, -1, shape.dim)

        def run(backend: SDPBackend, q: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(backend):
                for k, v in copies:
                    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
            return out.reshape(self.q.shape) if shape.queries == 1 else out.transpose(1, 2)

        for name, backend in BACKENDS.items():
            for way, q in ways.items():
                work = partial(run, backend, q)
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        out = work()
                except RuntimeError:  # This kernel does not take the problem.
                    continue
                self.check(name + way, 16, out)
                yield name + way, as_graph(work) if shape.queries == 1 else work

    def with_flashinfer(self) -> Iterator[tuple[str, Work]]:
        if not installed("flashinfer-python") or len(self.q) > 1 or self.mask is not None:
            return
        import flashinfer

        copies = [(self.k[0].clone(), self.v[0].clone()) for _ in range(self.layers)]
        attend = partial(flashinfer.single_prefill_with_kv_cache, self.q[0], causal=True)
        if self.shape.queries == 1:
            decode = flashinfer.single_decode_with_kv_cache
            attend = partial(decode, self.q[0, 0], use_tensor_cores=True)
        self.check("FlashInfer", 16, attend(*copies[0]).view(self.q.shape))
        yield "FlashInfer", as_graph(lambda: [attend(k, v) for k, v in copies])

    def race(self, own: dict[str, Work], rounds: int) -> tuple[dict[str, float], str, float]:
        """The microseconds a layer of each of `own`, and the fastest peer with its own."""
        peers = dict([*self.with_torch(), *self.with_flashinfer()])
        times = {name: us / self.layers for name, us in race(own | peers, rounds).items()}
        fastest = min(peers, key=times.__getitem__)
        return times, fastest, times[fastest]


def decode(rounds: int) -> None:
    rows = []
    for shape in DECODING:
        problem = Problem(shape)
        own = {format: problem.with_kvx_graph(format) for format in FORMATS}
        times, peer, peer_time = problem.race(own, rounds)
        row = [shape.title, f"{peer_time:.1f} ({peer})"]
        for format in FORMATS:
            stored_bytes = shape.values * bits_per_value(format, shape.dim) / 8
            share = stored_bytes / times[format] / read_bandwidth()
            row.append(f"{times[format]:.1f}, {peer_time / times[format]:.2f}x, {share:.0%}")
        rows.append(row)
    title = "Decoding in a graph: microseconds a layer, speed against the fastest peer in float16, "
    title += f"and share of plain reading ({read_bandwidth() / 1000:.0f} GB/s)"
    print_table(title, ["tokens", "fastest peer", *FORMATS], rows)


def steps(rounds: int) -> None:
    rows = []
    for shape in DECODING[0], DECODING[2]:
        problem = Problem(shape)
        ways = {
            "graph, with the store": partial(problem.with_kvx_graph, stores=True),
            "attend from Python": partial(problem.with_kvx, precision=None),
        }
        for way, prepare in ways.items():
            times = race({format: prepare(format) for format in FORMATS}, rounds)
            rows.append(
                [shape.title, way, *(f"{us / problem.layers:.1f}" for us in times.values())]
            )
    print_table("Other ways to decode: microseconds a layer", ["tokens", "way", *FORMATS], rows)


def prefill(rounds: int) -> None:
    rows = []
    settings = [(format, "fast") for format in FORMATS] + [("float16", "exact")]
    names = [", ".join(setting) for setting in settings]
    for shape in PREFILL:
        problem = Problem(shape)
        own = {name: problem.with_kvx(*x) for name, x in zip(names, settings, strict=True)}
        times, peer, peer_time = problem.race(own, rounds)
        cells = (f"{times[name] / 1000:.3g}, {peer_time / times[name]:.2f}x" for name in names)
        rows.append([shape.title, f"{peer_time / 1000:.3g} ({peer})", *cells])
    title = "Causal prefill: milliseconds, and speed against the fastest peer in float16"
    print_table(title, ["tokens", "fastest peer", *names], rows)
