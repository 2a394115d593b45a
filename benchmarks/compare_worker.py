"""The cases of compare.py, and the process that runs them with one installation of kvx.

It uses only the public API, and so nothing from kvx._bench: any release can be a side.

A case prepares its data and returns a function that does the work once. That function leaves the
data as it found them, and returns an output that the two sides must agree on.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import kvx
import numpy as np

Work = Callable[[], Any]

# Every release has these, which is why they are listed here.
FORMATS = "float32", "float16", "bfloat16", "int8", "fp8", "q8_0", "q4_0", "int4"
QUERY_HEADS = 32
KV_HEADS = 8
DIM = 128
BLOCK_SIZE = 16
CHUNK_TOKENS = 2048
FLOAT16_TOKEN_BYTES = 2 * KV_HEADS * DIM * 2
MAX_OUTPUT_NUMBERS = 4096


def normal(*shape: int) -> np.ndarray:
    """Random numbers that depend only on the shape, so that both sides get the same."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def last_of(calls: list[Work]) -> Work:
    def work() -> Any:
        for call in calls:
            output = call()
        return output

    return work


@dataclass
class Data:
    """What the cases are made from."""

    tokens: int
    """The length of a long context."""
    cold_bytes: int
    """A case that reads a cache cycles through this much, so that no CPU cache holds it."""
    folder: Path

    @cached_property
    def chunk(self) -> np.ndarray:
        """Keys and values, [2, tokens, heads, dim]."""
        return normal(2, CHUNK_TOKENS, KV_HEADS, DIM)

    def fill(self, cache: kvx.Cache, tokens: int) -> kvx.Sequence:
        """Drawing every token would take longer than the timing, so the chunk repeats."""
        sequence = cache.sequence()
        for start in range(0, tokens, CHUNK_TOKENS):
            k, v = self.chunk[:, : tokens - start]
            for layer in range(cache.layers):
                sequence.append(layer, k, v)
        return sequence

    def cold_sequences(self, **options: Any) -> list[kvx.Sequence]:
        """Long sequences, each in a cache of its own, that together take `cold_bytes`."""
        sequences = []
        total = 0
        while total < self.cold_bytes:
            cache = kvx.Cache(1, KV_HEADS, DIM, **options)
            sequences.append(self.fill(cache, self.tokens))
            total += cache.stats().used_bytes
        return sequences

    def pools(self) -> np.ndarray:
        """Pools of keys and values, float16 [2, blocks, block_size, heads, dim]."""
        chunks = math.ceil(self.cold_bytes / (CHUNK_TOKENS * FLOAT16_TOKEN_BYTES))
        slots = np.tile(self.chunk.astype(np.float16), (1, chunks, 1, 1))
        return slots.reshape(2, -1, BLOCK_SIZE, KV_HEADS, DIM)


def decode(data: Data, format: str, group: int) -> Work:
    """`group` query heads share each KV head."""
    q = normal(1, group * KV_HEADS, DIM)
    return last_of([partial(x.attend, 0, q) for x in data.cold_sequences(format=format)])


def prefill(data: Data, format: str) -> Work:
    tokens = data.tokens // 32
    q = normal(tokens, QUERY_HEADS, DIM)
    k, v = normal(2, tokens, KV_HEADS, DIM)
    out = np.empty_like(q)
    sequence = kvx.Cache(1, KV_HEADS, DIM, format=format).sequence()

    def work() -> Any:
        sequence.truncate(0)
        return sequence.attend(0, q, k=k, v=v, out=out)

    return work


def append(data: Data, format: str, tokens_per_call: int) -> Work:
    """It adds a sixteenth to a long context, and takes that back."""
    sequence = data.fill(kvx.Cache(1, KV_HEADS, DIM, format=format), data.tokens)
    k, v = data.chunk[:, :tokens_per_call]
    calls = math.ceil(data.tokens / 16 / tokens_per_call)

    def work() -> Any:
        for _ in range(calls):
            sequence.append(0, k, v)
        keys, _ = sequence.read(0, len(sequence) - 1)
        sequence.truncate(data.tokens)
        return keys

    return work


def masked_decode(data: Data) -> Work:
    q = normal(1, QUERY_HEADS, DIM)
    mask = normal(1, data.tokens) > -1
    return last_of([partial(x.attend, 0, q, mask=mask) for x in data.cold_sequences()])


def masked_drafts(data: Data) -> Work:
    """Eight drafts that each see only the first and themselves."""
    q = normal(8, QUERY_HEADS, DIM)
    mask = np.eye(8, dtype=bool)
    mask[:, 0] = True
    return last_of([partial(x.attend, 0, q, mask=mask) for x in data.cold_sequences()])


def windowed_step(data: Data) -> Work:
    q = normal(1, QUERY_HEADS, DIM)
    k, v = data.chunk[:, :1]

    def step(sequence: kvx.Sequence) -> Any:
        out = sequence.attend(0, q, k=k, v=v)
        sequence.truncate(data.tokens)
        return out

    sequences = data.cold_sequences(window=data.tokens // 4, sink_tokens=4)
    return last_of([partial(step, sequence) for sequence in sequences])


def sparse_step(data: Data) -> Work:
    """The queries differ, so that each step reads other blocks."""
    sparse = kvx.Sparse(pick_tokens=data.tokens // 10, local_tokens=data.tokens // 32)
    sequences = data.cold_sequences(sparse=sparse)
    queries = normal(8, 1, QUERY_HEADS, DIM)
    return last_of([partial(x.attend, 0, q) for q, x in itertools.product(queries, sequences)])


def batch_decode(data: Data) -> Work:
    """Sixteen sequences of different lengths."""
    shares = range(1, 17)
    unit = math.ceil(data.cold_bytes / FLOAT16_TOKEN_BYTES / sum(shares))
    cache = kvx.Cache(1, KV_HEADS, DIM)
    batch = cache.batch(data.fill(cache, share * unit) for share in shares)
    return partial(batch.attend, 0, normal(len(batch), 1, QUERY_HEADS, DIM))


def import_torch() -> Any:
    import torch

    torch.set_num_threads(kvx.get_num_threads())
    return torch


def overhead(_data: Data, framework: str) -> Work:
    """800 steps on tiny heads, at lengths from 13 to 20: nearly all of the time is the calls'."""
    q = normal(1, 2, 32)
    prompt = normal(16, 1, 32)
    if framework == "torch":
        q, prompt = map(import_torch().from_numpy, (q, prompt))
    token = prompt[:1]
    sequence = kvx.Cache(1, 1, 32).sequence()
    sequence.append(0, prompt, prompt)

    def work() -> Any:
        for _ in range(100):
            sequence.truncate(12)
            for _ in range(8):
                out = sequence.attend(0, q, k=token, v=token)
        return out

    return work


def fork_and_accept(data: Data) -> Work:
    """100 times: fork a long sequence, append eight drafts to the fork, and accept three."""
    cache = kvx.Cache(2, KV_HEADS, DIM)
    sequence = data.fill(cache, data.tokens - 5)  # the fork has to copy the unfinished block
    k, v = data.chunk[:, :8]

    def work() -> Any:
        for _ in range(100):
            fork = sequence.fork()
            for layer in range(cache.layers):
                fork.append(layer, k, v)
            fork.accept(8, [0, 2, 5])
        keys, _ = fork.read(0, len(fork) - 4)
        return keys

    return work


def ops_store(data: Data) -> Work:
    """64 rows a call, to every slot in a random order."""
    k_pool, v_pool = data.pools().reshape(2, -1, KV_HEADS, DIM)
    k, v = normal(2, 64, KV_HEADS, DIM).astype(np.float16)
    slots_of_calls = list(np.random.default_rng(0).permutation(len(k_pool)).reshape(-1, 64))

    def work() -> Any:
        for slots in slots_of_calls:
            kvx.ops.store(k, v, k_pool, v_pool, slots)
        return k_pool[:4]

    return work


def ops_paged_attention(data: Data) -> Work:
    """Four sequences that have all the blocks between them, in a random order."""
    k_pool, v_pool = data.pools()
    table = np.random.default_rng(0).permutation(len(k_pool)).reshape(4, -1)
    lengths = np.full(4, table.shape[1] * BLOCK_SIZE)
    q = normal(4, 1, QUERY_HEADS, DIM)
    return partial(kvx.ops.paged_attention, q, k_pool, v_pool, table, lengths)


def save_snapshot(data: Data) -> Work:
    sequence = data.fill(kvx.Cache(1, KV_HEADS, DIM), data.tokens // 2)
    path = data.folder / "snapshot"

    def work() -> Any:
        sequence.save(path)
        with path.open("rb") as file:
            file.seek(-MAX_OUTPUT_NUMBERS, os.SEEK_END)
            return np.frombuffer(file.read(), np.uint8)

    return work


def load_snapshot(data: Data) -> Work:
    path = data.folder / "snapshot"
    data.fill(kvx.Cache(1, KV_HEADS, DIM), data.tokens).save(path)

    def work() -> Any:
        sequence = kvx.Cache(1, KV_HEADS, DIM).load(path)
        _, values = sequence.read(0, data.tokens - 4)
        return values

    return work


def model_step(data: Data) -> Work:
    """Eight decode steps of a Llama whose weights are random, and so few that the cache shows."""
    torch = import_torch()
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=data.tokens,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt = torch.randint(config.vocab_size, (1, data.tokens // 16))
    cache = kvx.transformers.Cache(config)
    with torch.inference_mode():
        model(prompt, cache=cache)

    @torch.inference_mode()
    def work() -> Any:
        for token in prompt[:, :8].split(1, dim=1):
            logits = model(token, cache=cache).logits
        cache.crop(-8)
        return logits

    return work


def all_cases() -> dict[str, Callable[[Data], Work]]:
    cases: dict[str, Callable[[Data], Work]] = {}
    for format, group in itertools.product(FORMATS, (1, 4)):
        cases[f"decode {format}, group {group}"] = partial(decode, format=format, group=group)
    for format in "float16", "int8", "int4":
        cases[f"prefill {format}"] = partial(prefill, format=format)
    cases["append float16, 1 token"] = partial(append, format="float16", tokens_per_call=1)
    cases["append int8, 256 tokens"] = partial(append, format="int8", tokens_per_call=256)
    cases["masked decode"] = masked_decode
    cases["masked drafts"] = masked_drafts
    cases["windowed step"] = windowed_step
    cases["sparse step"] = sparse_step
    cases["batch"] = batch_decode
    cases["fork and accept"] = fork_and_accept
    cases["ops.store"] = ops_store
    cases["ops.paged_attention"] = ops_paged_attention
    cases["snapshot save"] = save_snapshot
    cases["snapshot load"] = load_snapshot
    cases["overhead numpy"] = partial(overhead, framework="numpy")
    # These come last, so that torch's threads are in no other case's process.
    cases["overhead torch"] = partial(overhead, framework="torch")
    cases["model step"] = model_step
    return cases


class Server:
    """Its methods are the commands that compare.py sends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cases = all_cases()

    def describe(self) -> dict[str, Any]:
        return {
            "package": str(Path(kvx.__file__).parent),
            "threads": kvx.get_num_threads(),
            "cases": list(self._cases),
        }

    def configure(self, threads: int, tokens: int, cold_mib: int) -> None:
        kvx.set_num_threads(threads)
        self._data = Data(tokens, cold_mib << 20, self._folder)

    def prepare(self, case: str) -> list[float]:
        """Run the case once, and return a sample of its output."""
        self._work = None  # the last case's memory is freed before this one takes its own
        self._work = self._cases[case](self._data)
        output = np.asarray(self._work()).ravel()
        # An odd stride does not meet the same channel in every row.
        stride = len(output) // MAX_OUTPUT_NUMBERS | 1
        return output[::stride].tolist()

    def time(self, repeats: int) -> float:
        """The mean seconds of so many runs."""
        start = time.perf_counter()
        for _ in range(repeats):
            self._work()
        return (time.perf_counter() - start) / repeats


def main() -> None:
    answers = sys.stdout
    sys.stdout = sys.stderr  # what a library prints must not pass for an answer
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        for line in sys.stdin:
            command, arguments = json.loads(line)
            answer = getattr(server, command)(**arguments)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
