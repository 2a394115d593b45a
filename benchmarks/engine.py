"""Engine operations: copies, edits, draft verification, ragged batches and beams."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import kvx
import native_build
import numpy as np
import peers
import torch
import transformers
from kvx._bench.case import Case
from kvx._bench.contenders import filled_cache
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race, run_all

HEADS = 8
DIM = 128
POOL_SLOTS = 1 << 17  # 256 MiB a pool
rng = np.random.default_rng(0)


def each(call: Callable[..., object], arguments: list[tuple[object, ...]]) -> None:
    for row in arguments:
        call(*row)


def copies(rows: int) -> list[list[str]]:
    """Every call gets other slots, so none finds its rows in a CPU cache."""
    calls = max(8, 4096 // rows)
    k_pool = torch.randn(POOL_SLOTS, HEADS, DIM, dtype=torch.float16)
    v_pool = torch.randn_like(k_pool)
    pools = [k_pool, v_pool]
    k, v = torch.randn(2, calls, rows, HEADS, DIM, dtype=torch.float16)
    distinct_slots = rng.permutation(POOL_SLOTS)[: 2 * calls * rows]
    dst, src = torch.from_numpy(distinct_slots).view(2, calls, rows)
    stores = list(zip(k, v, dst, strict=True))
    moves = list(zip(dst, src, strict=True))

    def torch_store(k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        k_pool[slots] = k
        v_pool[slots] = v

    def torch_move(dst: torch.Tensor, src: torch.Tensor) -> None:
        for pool in pools:
            pool[dst] = pool[src]

    def kvx_store(k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        kvx.ops.store(k, v, k_pool, v_pool, slots)

    each(kvx_store, stores)
    each(partial(kvx.ops.copy_slots, pools), [move[::-1] for move in moves])
    assert torch.equal(k_pool[dst], k) and torch.equal(v_pool[src], v)
    spare = torch.zeros(2, *k.shape, dtype=k.dtype)
    blocks = [
        (target.data_ptr(), source.data_ptr(), source.nbytes, kvx.get_num_threads())
        for target, source in zip(spare.flatten(0, 1), [*k, *v], strict=True)
    ]
    contenders = {
        "kvx store": partial(each, kvx_store, stores),
        "torch store": partial(each, torch_store, stores),
        "kvx copy_slots": partial(each, partial(kvx.ops.copy_slots, pools), moves),
        "torch copy_slots": partial(each, torch_move, moves),
        "memcpy": partial(each, native_build.machine().copy_bytes, blocks),
    }
    times = {name: 1e6 * seconds / calls for name, seconds in race(contenders, 15).items()}
    table = []
    for name in "store", "copy_slots":
        kvx_time = times[f"kvx {name}"]
        against_torch = f"{times[f'torch {name}'] / kvx_time:.1f}x"
        of_memcpy = f"{times['memcpy'] / kvx_time:.0%}" if rows > 1000 else ""
        table.append([name, f"{rows:,}", f"{kvx_time:.1f}", against_torch, of_memcpy])
    return table


def edits() -> list[list[str]]:
    layers = 4
    drafts = rng.standard_normal((8, HEADS, DIM), np.float32)
    sequences = {length: kvx.Cache(layers, HEADS, DIM).sequence() for length in (1_000, 100_000)}
    for length, seq in sequences.items():
        prompt = np.broadcast_to(drafts[:1], (length, HEADS, DIM))
        for layer in range(layers):
            seq.append(layer, prompt, prompt)
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(2000):
        for length, seq in sequences.items():
            for layer in range(layers):
                seq.append(layer, drafts, drafts)
            for name, arguments in ("accept", (8, [0, 2, 5])), ("truncate", (length,)):
                start = time.perf_counter()
                getattr(seq, name)(*arguments)
                times.setdefault((name, length), []).append(time.perf_counter() - start)
            assert len(seq) == length
    table = []
    for name in "accept", "truncate":
        short, long = (1e6 * np.median(times[name, length]) for length in sequences)
        table.append([name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.2f}x"])
    return table


def verification() -> list[list[str]]:
    """8 draft tokens under a tree mask, against multiply-adds that touch no memory."""
    case = Case.random(8, 32768, 32, HEADS, DIM)
    # Six drafts are siblings below the first. The last sees all, so that the case can check it.
    mask = np.tril(np.ones((8, 8), bool))
    mask[1:-1, 1:-1] &= np.eye(6, dtype=bool)
    copies = 4
    contenders = {}
    for format in "float16", "int8":
        sequences = [filled_cache(case, format)[1] for _ in range(copies)]
        steps = [partial(seq.attend, 0, case.q, mask=mask) for seq in sequences]
        case.check_kvx(format, steps[0]())
        contenders[format] = partial(run_all, steps)
    contenders["peak"] = peers.plain_arithmetic(copies * case.multiply_adds)
    times = race(contenders, 15)
    return [
        [name, f"{1000 * seconds / copies:.1f}", f"{times['peak'] / seconds:.0%}"]
        for name, seconds in times.items()
    ]


def ragged() -> list[list[str]]:
    threads = kvx.get_num_threads()
    cache = kvx.Cache(2, HEADS, DIM)
    case = Case.random(32, 32768, 32, HEADS, DIM)
    batch = cache.batch(cache.sequence() for _ in range(32))
    for layer in range(2):
        for seq, length in zip(batch, [100] * 31 + [32768], strict=True):
            seq.append(layer, case.k[:length], case.v[:length])
    np.testing.assert_allclose(batch.attend(0, case.q[:, None])[-1, 0], case.last_row, atol=1e-3)

    layers_of_steps = (0, 1) * 4

    def run(count: int) -> None:
        kvx.set_num_threads(count)
        for layer in layers_of_steps:
            batch.attend(layer, case.q[:, None])

    times = race({str(count): partial(run, count) for count in (1, threads)}, 15)
    return [
        [count, f"{1000 * seconds / len(layers_of_steps):.1f}", f"{times['1'] / seconds:.2f}x"]
        for count, seconds in times.items()
    ]


def beams() -> list[list[str]]:
    """The least memory_limit that would have done: the peak of the used bytes."""

    def direct(count: int) -> int:
        cache = kvx.Cache(1, HEADS, DIM)
        x = np.ones((4096, HEADS, DIM), np.float32)
        seq = cache.sequence()
        seq.append(0, x, x)
        batch = cache.batch(seq.fork() for _ in range(count))
        for _ in range(32):
            batch.append(0, x[:count, None], x[:count, None])
        return cache.stats().used_bytes

    def through_transformers(count: int) -> int:
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=2, vocab_size=256, max_position_embeddings=8192
        )
        model = transformers.LlamaForCausalLM(config).eval()
        peaks = []
        cache = kvx.transformers.Cache(config)
        for layer in model.model.layers:
            layer.register_forward_hook(lambda *_: peaks.append(cache.stats().used_bytes))
        prompt = torch.randint(3, 256, (1, 4096))
        model.generate(prompt, cache=cache, num_beams=count, min_new_tokens=32, max_new_tokens=32)
        return max(peaks)

    ways = {"kvx.Cache": direct, "transformers": through_transformers}
    return [[name, f"{way(8) / way(1):.3f}x"] for name, way in ways.items()]


def main() -> None:
    torch.set_num_threads(kvx.get_num_threads())
    print(describe_cpu())
    header = "operation", "rows", "microseconds", "against torch", "of memcpy"
    print_table("Copies of K and V", header, [x for rows in (1, 64, 4096) for x in copies(rows)])
    print_table("Microseconds an edit", ["edit", "at 1K tokens", "at 100K", "ratio"], edits())
    print_table("Verifying 8 drafts at 32K", ["format", "ms", "of peak"], verification())
    print_table("One sequence of 32K and 31 of 100", ["threads", "ms", "speed-up"], ragged())
    print_table("8 beams of 32 tokens on 4K", ["through", "peak memory over one beam's"], beams())


if __name__ == "__main__":
    main()
