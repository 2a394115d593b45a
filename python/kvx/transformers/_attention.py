"""attn_implementation="kvx": fused attention also for models with a soft cap or sink logits."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.masking_utils import eager_mask, sdpa_mask

from ._implementation import NAME, add_name_to_tables, settle
from ._placeholder import view_to_attend


def dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sink_logits: torch.Tensor | None,
) -> torch.Tensor:
    """Attention over plain tensors, with the soft cap and sink logits that SDPA does not have."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    if scale is None:
        scale = q.shape[3] ** -0.5
    scores = (q @ k.transpose(2, 3)).float() * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    if sink_logits is not None:
        # A sink is one more column in the softmax. It has no value, so its weight is dropped.
        sink_column = sink_logits[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_column], 3)
    weights = scores.softmax(3)[..., : k.shape[2]]
    weights = torch.dropout(weights, dropout, train=dropout > 0)
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()


def _eager_function_if_needed(module: torch.nn.Module) -> Any:
    """An encoder may make no mask, so that kvx first meets it in its first layer's attention."""
    config = getattr(module, "config", None)
    if getattr(config, "_attn_implementation", None) != NAME or settle(config) != "eager":
        return None
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """The function behind `attn_implementation="kvx"`. It works with any cache, or with none.

    Args:
        module: The model's attention layer.
        query: [rows, query heads, queries, dim].
        key, value: [rows, KV heads, tokens, dim]: kvx's placeholders, or plain tensors.
        attention_mask: Boolean or additive, [rows, 1 or query heads, queries, tokens].
        dropout: The share of weights to drop. Attention is fused only if it is 0.
        scaling: Multiplies the scores; 1 / sqrt(dim) by default.
        is_causal: Whether attention without a mask is causal. By default the module says.
        softcap: Scores become softcap * tanh(score / softcap).
        s_aux: The sink logits, [query heads].
        position_bias: Added to the scores, as in T5.
        **kwargs: Passed on to transformers' SDPA function, if that is used.

    Returns:
        The output, [rows, queries, query heads, value dim], and None for the weights.
    """
    view = None if dropout else view_to_attend(query, key, value)
    if view is None and (eager := _eager_function_if_needed(module)):
        extras = {"softcap": softcap, "s_aux": s_aux, "position_bias": position_bias}
        kwargs |= {name: value for name, value in extras.items() if value is not None}
        return eager(  # type: ignore[no-any-return]
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs
        )
    if view is None and softcap is None and s_aux is None:
        return sdpa_attention.sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, position_bias,
            **kwargs,
        )  # fmt: skip
    mask = attention_mask
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal) and mask is None and query.shape[2] > 1
    if position_bias is not None:
        mask = sdpa_attention.create_position_bias_mask(position_bias, mask, causal, query, key)
        causal = False
    out = None if view is None else view.attend(query, mask, causal, scaling, softcap, s_aux)
    if out is None:
        out = dense_attention(query, key, value, mask, causal, dropout, scaling, softcap, s_aux)
    return out, None


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Any:
    """SDPA's mask, or the eager one for a model that turns out to need its eager attention."""
    if config is not None and settle(config) == "eager":
        return eager_mask(*arguments, config=config, **options)
    return sdpa_mask(*arguments, config=config, **options)


def register() -> None:
    """Make "kvx" a value of `attn_implementation`."""
    AttentionInterface.register(NAME, attention)
    # Without a mask function of its own, an attention function gets no mask, and sees padding.
    AttentionMaskInterface.register(NAME, make_mask)
    add_name_to_tables()
