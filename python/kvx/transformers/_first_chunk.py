"""A first chunk's attention by torch, on hardware where that is faster than kvx's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from .._adapter.model_cache import ModelCache

# With fewer tokens, the products are too small for the matrix instructions to matter.
_LEAST_TOKENS = 64
# torch has kernels that use these instructions, and kvx has none.
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16"), torch.float16: ("amx_fp16",)}
_is_allowed = ContextVar("is_allowed", default=True)


@contextlib.contextmanager
def left_to_kvx() -> Iterator[None]:
    """For measuring a format: a first chunk's queries then see what is stored, as later ones do."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)


@functools.cache
def has_matrix_instructions(dtype: torch.dtype) -> bool:
    # Releases of torch that cannot tell are left to kvx.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in _INSTRUCTIONS.get(dtype, ()))


def is_on_cuda(k: torch.Tensor) -> bool:
    return k.is_cuda


def suits_expansion() -> bool:
    """Latent attention is faster with a first chunk's expanded keys than with its latents."""
    return _is_allowed.get()


def suits_torch(model_cache: ModelCache, layer: int, k: torch.Tensor) -> bool:
    """Whether torch is faster for these first keys, and gives a result that the user expects."""
    if k.shape[2] < _LEAST_TOKENS or not _is_allowed.get():
        return False
    if model_cache.adds_window or model_cache.layout.layers[layer].window:
        return False
    if is_on_cuda(k):
        return model_cache.stores_models_dtype or model_cache.asks_for_fast
    if not k.is_cpu or not has_matrix_instructions(k.dtype):
        return False
    return model_cache.stores_models_dtype and not model_cache.needs_query_positions


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """Takes [rows, heads, tokens, dim], and gives [rows, tokens, heads, dim]."""
    if mask is not None and mask.stride(1) == 0:
        mask = mask[:, :1]  # torch would make a copy of it for each head
    if is_on_cuda(k) and (mask is not None or k.dtype == torch.float32):
        # torch's fused kernels for these take no groups, and its other one keeps all the scores.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous()
