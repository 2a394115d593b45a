"""kvx check: the cases. Each compares kvx, in one format and on one device, with the reference.

The reference attends to what `read` gives back, so it needs no decoder for any format. The `store`
case is the one that checks `read` itself, against the values that went in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import Cache, Sequence, Sparse, cuda, from_dlpack, ops
from .._bench.formats import bits_per_value, has_own_rows
from .._bench.machine import is_cuda, torch_device
from . import reference

KV_HEADS = 2
QUERY_HEADS = 8
DIM = 128
# The reference takes these as arguments, but kvx has them from the cache.
_REFERENCE_ONLY = "window", "sink_tokens", "exact"


def refusal(format: str, device: str, dim: int = DIM) -> str | None:
    """Why kvx makes no cache in this format with this head size, or None if it does."""
    try:
        Cache(1, KV_HEADS, dim, format=format, device=device)
    except ValueError as error:
        return str(error)
    return None


def _stored_error_bound(format: str) -> float:
    if format in reference.STORED_ERRORS:
        return reference.STORED_ERRORS[format]
    # This takes a format to spend at least half of its bits on precision. It stays below 1, which
    # is the error of storing nothing.
    return min(2 ** (1 - bits_per_value(format, DIM) / 2), 0.9)


def _worst(shares: Iterable[float]) -> float:
    """Unlike the built-in max, this lets a NaN through."""
    return float(np.max(list(shares)))


class Cases:
    """Each public method is a case, and returns its greatest error as a share of the tolerance.

    A case that the format has no part in returns None.
    """

    def __init__(self, device: str, format: str) -> None:
        self._device = device
        self._format = format
        self._random = np.random.default_rng(0)

    def _normal(self, *shape: int) -> Any:
        return self._random.standard_normal(shape, np.float32)

    def _on_device(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return from_dlpack(x).to(self._device)
        return x

    def _cache(self, dim: int = DIM, **options: Any) -> Cache:
        options.setdefault("exact_tokens", (0, 0))
        options.setdefault("precision", "exact")
        return Cache(1, KV_HEADS, dim, format=self._format, device=self._device, **options)

    def _sequence_of(self, k: Any, v: Any, cache: Cache | None = None) -> Sequence:
        cache = cache or self._cache(k.shape[2])
        sequence = cache.sequence()
        sequence.append(0, self._on_device(k), self._on_device(v))
        return sequence

    def _random_sequence(self, tokens: int, dim: int = DIM, cache: Cache | None = None) -> Sequence:
        k, v = self._normal(2, tokens, KV_HEADS, dim)
        return self._sequence_of(k, v, cache)

    def _compare(self, results: Iterable[Any], expected: Iterable[Any]) -> float:
        tolerance = reference.tolerance(self._format)
        shares = []
        for result, wanted in zip(results, expected, strict=True):
            error = abs(np.asarray(result) - wanted)
            shares.append(np.max(error / (tolerance * (1 + abs(wanted)))))
        return _worst(shares)

    def _attend(
        self, sequence: Sequence, queries: int, stored: Any = None, **options: Any
    ) -> float:
        """The reference attends to `stored`, which is by default what the sequence reads back."""
        k, v = stored or sequence.read(0)
        q = self._normal(queries, QUERY_HEADS, k.shape[2])
        expected = reference.attention(q, k, v, **options)
        kvx_options = {
            name: self._on_device(value)
            for name, value in options.items()
            if name not in _REFERENCE_ONLY
        }
        results = sequence.attend(0, self._on_device(q), return_lse=True, **kvx_options)
        return self._compare(results, expected)

    def _decode_and_prefill(self, sequence: Sequence, stored: Any = None, **options: Any) -> float:
        return _worst(self._attend(sequence, queries, stored, **options) for queries in (1, 20))

    def store(self) -> float:
        given = self._normal(2, 50, KV_HEADS, DIM)
        read_back = np.array(self._sequence_of(*given).read(0))
        error = np.linalg.norm(read_back - given) / np.linalg.norm(given)
        return float(error) / _stored_error_bound(self._format)

    def decode(self) -> float:
        return _worst(self._attend(self._random_sequence(tokens), 1) for tokens in (1, 33, 1500))

    def prefill(self) -> float:
        return self._attend(self._random_sequence(300), 45)

    def fast(self) -> float:
        """Against the values that went in, "fast" is off by little more than "exact" is."""
        k, v = self._normal(2, 300, KV_HEADS, DIM)
        q = self._normal(32, QUERY_HEADS, DIM)
        expected, _ = reference.attention(q, k, v, causal=False)

        def error(precision: str, queries: int) -> float:
            sequence = self._sequence_of(k, v, self._cache(precision=precision))
            calls = np.split(q, len(q) // queries)
            outs = [sequence.attend(0, self._on_device(rows), causal=False) for rows in calls]
            return float(np.linalg.norm(np.concatenate(outs) - expected))

        allowed = reference.fast_error_ratio(bits_per_value(self._format, DIM))
        return _worst(error("fast", n) / error("exact", n) / allowed for n in (1, len(q)))

    def options(self) -> float:
        mask = self._normal(QUERY_HEADS, 1, 90) > -0.5
        logits = self._normal(QUERY_HEADS)
        sequence = self._random_sequence(100)
        return self._decode_and_prefill(sequence, mask=mask, softcap=5.0, sink_logits=logits)

    def head_sizes(self) -> float:
        """With the most awkward head size that the format takes."""
        dim = next(dim for dim in (100, 96, 64, DIM) if not refusal(self._format, "cpu", dim))
        return self._decode_and_prefill(self._random_sequence(40, dim))

    def window(self) -> float:
        rule: dict[str, Any] = {"window": 40, "sink_tokens": 3}
        k, v = self._normal(2, 220, KV_HEADS, DIM)
        sequence, whole = (
            self._sequence_of(k[:200], v[:200], self._cache(**options)) for options in (rule, {})
        )
        for each in sequence, whole:
            each.append(0, self._on_device(k[200:]), self._on_device(v[200:]))
        # The window has freed tokens, so the reference reads them from a cache that has none.
        stored = whole.read(0)
        return self._decode_and_prefill(sequence, stored, **rule)

    def edits(self) -> float:
        """An edit of a fork moves its tokens, and leaves the original alone."""
        sequence = self._random_sequence(40)
        before = np.array(sequence.read(0))
        fork = sequence.fork()
        fork.accept(10, [0, 3, 9])
        accepted = [*range(30), 30, 33, 39]
        fork.keep(range(1, 33, 2))
        kept = accepted[1::2]
        original_is_intact = np.array_equal(np.array(sequence.read(0)), before)
        after = np.array(fork.read(0))
        if has_own_rows(self._format):
            return 0 if original_is_intact and np.array_equal(after, before[:, kept]) else np.inf
        # A row that leaves its centre is rounded once more.
        error = np.linalg.norm(after - before[:, kept]) / np.linalg.norm(after)
        return float(error) / _stored_error_bound(self._format) if original_is_intact else np.inf

    def batch(self) -> float:
        cache = self._cache()
        batch = cache.batch(self._random_sequence(n, cache=cache) for n in (300, 5, 17))
        counts = [1, 12, 1]
        q = self._normal(sum(counts), QUERY_HEADS, DIM)
        k, v = map(self._on_device, self._normal(2, sum(counts), KV_HEADS, DIM))
        out = batch.attend(0, self._on_device(q), k=k, v=v, counts=counts)
        parts = zip(np.split(q, np.cumsum(counts[:-1])), batch, strict=True)
        expected = [reference.attention(rows, *sequence.read(0))[0] for rows, sequence in parts]
        return self._compare([out], [np.concatenate(expected)])

    def hidden_nan(self) -> float:
        """A masked token does not reach the output, even if it holds NaN."""
        k, v = self._normal(2, 60, KV_HEADS, DIM)
        mask = np.arange(60)[None] != 7
        k[7] = v[7] = np.nan
        sequence = self._sequence_of(k, v)
        without_nan = [np.where(mask.T[..., None], side, 0) for side in sequence.read(0)]
        return self._decode_and_prefill(sequence, without_nan, mask=mask)

    def exact_tokens(self) -> float:
        sequence = self._random_sequence(100, cache=self._cache(exact_tokens=(4, 32)))
        keys, values = sequence.read(0, exact=True)
        shares = []
        for queries in 1, 50:
            is_exact = reference.exact_for(queries, 100, first=4, last=32)
            shares.append(self._attend(sequence, queries, exact=(keys, values, is_exact)))
        return _worst(shares)

    def sparse(self) -> float:
        """A sparse step equals a dense one that is masked to the chosen blocks."""
        cache = self._cache(sparse=Sparse(pick_tokens=64, init_tokens=16, local_tokens=16))
        sequence = self._random_sequence(500, cache=cache)
        q = self._normal(1, KV_HEADS, DIM)
        results = sequence.attend(0, self._on_device(q), return_lse=True)
        block_of_token = np.arange(500) // cache.block_size
        seen = [np.isin(block_of_token, chosen) for chosen in np.asarray(sequence.chosen_blocks(0))]
        mask = np.array(seen)[:, None]
        return self._compare(results, reference.attention(q, *sequence.read(0), mask=mask))

    def plan(self) -> float:
        cache = self._cache()
        batch = cache.batch(self._random_sequence(n, cache=cache) for n in (700, 40))
        plan = cuda.Plan(batch, query_heads=QUERY_HEADS, max_tokens=1000)
        q = self._normal(2, 1, QUERY_HEADS, DIM)
        k, v = map(self._on_device, self._normal(2, 2, 1, KV_HEADS, DIM))
        plan.advance()
        out = plan.run(0, self._on_device(q), k=k, v=v, out=self._on_device(q))
        expected = [reference.attention(q[i], *batch[i].read(0))[0] for i in range(2)]
        return self._compare([out], [np.array(expected)])

    def ops(self) -> float:
        """On float32 pools of 6 blocks of 4 tokens, whatever the format."""
        before = self._normal(2, 6, 4, KV_HEADS, DIM)
        q = self._normal(1, 1, QUERY_HEADS, DIM)
        rows = self._normal(2, 3, KV_HEADS, DIM)
        pools = k_pool, v_pool = [self._on_device(pool.copy()) for pool in before]
        table = self._on_device(np.array([[4, 0, 2]]))
        lengths = self._on_device(np.array([11]))

        # Rows 0 and 2 become the last two of three drafts in block 2, and are then accepted.
        ops.store(rows[0], rows[1], k_pool, v_pool, self._on_device(np.array([9, -1, 10])))
        ops.accept_drafts(pools, [0, 2], [1, 2], lengths, rewind=3, block_table=table)
        # Blocks 0 and 4 swap their contents.
        ops.copy_slots(pools, self._on_device(np.array([0, 4])), [4, 0])
        out = ops.paged_attention(self._on_device(q), k_pool, v_pool, table, [10])

        k, v = np.concatenate([before[:, 0], before[:, 4], rows[:, [0, 2]]], axis=1)
        expected, _ = reference.attention(q[0], k, v)
        return self._compare([out], [expected[None]])

    def _framework(self, convert: Callable[[Any], Any], to_numpy: Callable[[Any], Any]) -> float:
        """With tensors at an offset in their buffer, which the framework is still computing."""
        tensors = self._normal(3, 9, KV_HEADS, DIM)
        sequence = self._cache().sequence()
        q, k, v = convert(tensors / 2) * 2
        out = sequence.attend(0, q, k=k, v=v)
        if type(out) is not type(q) or out.__dlpack_device__() != q.__dlpack_device__():
            return np.inf
        stored = self._sequence_of(tensors[1], tensors[2]).read(0)
        expected, _ = reference.attention(tensors[0], *stored)
        return self._compare([to_numpy(out * 2) / 2], [expected])

    def torch(self) -> float:
        import torch

        # On a Mac, a CPU cache too takes tensors from the GPU.
        device = torch_device(self._device if is_cuda(self._device) else "metal")

        def run() -> float:
            return self._framework(
                lambda x: torch.tensor(x, device=device), lambda x: x.cpu().numpy()
            )

        if not is_cuda(device):
            return run()
        with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
            return run()

    def mlx(self) -> float:
        import mlx.core as mx

        return self._framework(mx.array, np.array)
