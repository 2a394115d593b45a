"""kvx and its peers behind one interface, each in the layout that suits it best.

Each function stores a case's tokens, and returns an `Attend` for its queries. A peer's framework is
imported only when its function is called.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import Array, Cache, Sequence, cuda, from_dlpack
from .case import Case
from .graphs import capture
from .machine import torch_device

Attend = Callable[[], Any]
"""Runs attention once, and gives what `Case.check` takes. On CUDA, it need not wait for that."""


def filled_cache(case: Case, format: str, precision: str | None = None) -> tuple[Cache, Sequence]:
    _, kv_heads, dim = case.k.shape
    cache = Cache(1, kv_heads, dim, format=format, precision=precision, device=case.device)
    sequence = cache.sequence()
    sequence.append(0, case.k, case.v)
    return cache, sequence


def with_kvx(case: Case, format: str, precision: str | None = None) -> Attend:
    _, sequence = filled_cache(case, format, precision)
    return partial(sequence.attend, 0, from_dlpack(case.q).to(case.device))


def with_kvx_graph(case: Case, format: str, precision: str | None = None) -> Attend:
    """A plan's step, replayed as a CUDA graph."""
    queries, query_heads, _ = case.q.shape
    tokens, kv_heads, dim = case.k.shape

    def step_on_gpu(x: Any) -> Array:
        return from_dlpack(x[None, -queries:]).to(case.device)

    cache = Cache(1, kv_heads, dim, format=format, precision=precision, device=case.device)
    batch = cache.batch([cache.sequence()])
    batch[0].append(0, case.k[:-queries], case.v[:-queries])
    plan = cuda.Plan(batch, query_heads=query_heads, max_tokens=tokens, queries=queries)
    q = step_on_gpu(case.q)
    out = step_on_gpu(case.q)
    plan.advance()
    plan.run(0, q, k=step_on_gpu(case.k), v=step_on_gpu(case.v), out=out)
    cuda.synchronize(case.device)
    replay = capture(case.device, partial(plan.run, 0, q, out=out))

    def attend() -> Array:
        replay()
        return out

    return attend


def with_torch(case: Case, dtype: str) -> Attend:
    import torch

    attention = torch.nn.functional.scaled_dot_product_attention
    device = torch_device(case.device)
    q, k, v = (torch.from_numpy(x).to(device, getattr(torch, dtype)) for x in case.head_major())
    if case.is_decode and device == "cpu":
        # Passing a KV head's query heads as rows is many times faster there than enable_gqa.
        rows = q.reshape(1, k.shape[1], -1, k.shape[3])
        return lambda: attention(rows, k, v).reshape(case.q.shape)

    def attend() -> Any:
        out = attention(q, k, v, is_causal=not case.is_decode, enable_gqa=True)
        if device == "mps":
            torch.mps.synchronize()
        return out.transpose(1, 2)

    return attend


def with_flashinfer(case: Case) -> Attend:
    import flashinfer
    import torch

    q, k, v = (torch.from_numpy(x).to(case.device, torch.float16) for x in (case.q, case.k, case.v))
    if case.is_decode:
        return partial(flashinfer.single_decode_with_kv_cache, q[0], k, v, use_tensor_cores=True)
    return partial(flashinfer.single_prefill_with_kv_cache, q, k, v, causal=True)


def with_mlx(case: Case, bits: int) -> Attend:
    """MLX's own attention for 16 bits, and mlx-lm's quantized one for fewer."""
    import mlx.core as mx

    arrays: list[Any] = [mx.array(x).astype(mx.float16) for x in case.head_major()]
    q, k, v = arrays
    attention = mx.fast.scaled_dot_product_attention
    if bits < 16:
        from mlx_lm.models.base import quantized_scaled_dot_product_attention

        k = mx.quantize(k, bits=bits)
        v = mx.quantize(v, bits=bits)
        attention = partial(quantized_scaled_dot_product_attention, bits=bits)
    mx.eval(q, k, v)
    scale = case.q.shape[2] ** -0.5
    mask = None if case.is_decode else "causal"

    def attend() -> Any:
        # mlx-lm scales the queries in place, so it gets an array of its own.
        out = attention(q.reshape(q.shape), k, v, scale=scale, mask=mask)
        mx.eval(out)
        return out.swapaxes(1, 2)

    return attend
