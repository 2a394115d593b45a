"""A first chunk's attention by torch, where the CPU multiplies its dtype faster than kvx can."""

from __future__ import annotations

import functools

import torch

from .._adapter.model_cache import ModelCache

# With fewer tokens, the products are too small for the matrix instructions to matter.
_LEAST_TOKENS = 64
# kvx has no kernels for these, and torch has.
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16"), torch.float16: ("amx_fp16",)}


@functools.cache
def has_matrix_instructions(dtype: torch.dtype) -> bool:
    # Releases of torch that cannot tell are left to kvx.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in _INSTRUCTIONS.get(dtype, ()))


def suits_torch(model_cache: ModelCache, layer: int, k: torch.Tensor) -> bool:
    """Whether torch is faster for these first keys, and sees just what kvx would see."""
    if k.shape[2] < _LEAST_TOKENS or k.device.type != "cpu" or not has_matrix_instructions(k.dtype):
        return False
    if model_cache.needs_query_positions or model_cache.layout.layers[layer].window:
        return False
    return model_cache.stores_models_dtype


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """Takes [rows, heads, tokens, dim], and gives [rows, tokens, heads, dim]."""
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous()
