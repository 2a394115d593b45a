"""attn_implementation="kvx": fused attention also for models with a soft cap or sink logits."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.masking_utils import sdpa_mask

from ._handle import common_moment


def _dense_attention(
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
    """For tensors that are not kvx's, where SDPA has no way to say what the model wants."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.transpose(2, 3)).float() * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = torch.dropout(scores.softmax(3)[..., : k.shape[2]], dropout, train=dropout > 0)
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()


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
    moment = None if dropout else common_moment(query, key, value)
    if moment is None and softcap is None and s_aux is None:
        return sdpa_attention.sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, position_bias,
            **kwargs,
        )  # fmt: skip
    mask = attention_mask
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and mask is None and query.shape[2] > 1
    if position_bias is not None:
        mask = sdpa_attention.create_position_bias_mask(position_bias, mask, causal, query, key)
        causal = False
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux}
    out = None if moment is None else moment.attend(query, mask, causal, **options)
    if out is None:
        out = _dense_attention(query, key, value, mask, causal, dropout, **options)
    return out, None


def register() -> None:
    AttentionInterface.register("kvx", attention)
    # Without a mask function of its own, an attention function gets no mask, and sees padding.
    AttentionMaskInterface.register("kvx", sdpa_mask)
