"""Attention in numpy and float64, which shares nothing with the kernels that it judges."""

from __future__ import annotations

from typing import Any

import numpy as np

# What a format's rounding may do to normal data, relative to its norm. A format need not be listed:
# `kvx check` then derives a looser bound from its size.
STORED_ERRORS = {
    "float32": 1e-6,
    "float16": 3e-4,
    "bfloat16": 2e-3,
    "int8": 8e-3,
    "fp8": 3e-2,
    "q8_0": 6e-3,
    "q4_0": 0.1,
    "int4": 0.09,
    "kv4": 0.11,
}
_FLOAT_FORMATS = "float32", "float16", "bfloat16", "fp8"


def tolerance(key_format: str) -> float:
    """For unit normal data. Integer keys meet queries rounded to 16 bits, so theirs is wider."""
    return 2e-5 if key_format in _FLOAT_FORMATS else 2e-4


def fast_error_ratio(bits: float) -> float:
    """How many times the error of "exact" that of "fast" may be, in a format of so many bits."""
    if bits >= 16:
        return 2
    return 1.5 if bits >= 8 else 1.05


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = True,
    scale: float | None = None,
    mask: Any = None,
    softcap: float | None = None,
    sink_logits: Any = None,
    window: int | None = None,
    sink_tokens: int = 0,
    positions: Any = (),
    exact: tuple[Any, Any, Any] | None = None,
) -> tuple[Any, Any]:
    """The output and the log-sum-exp. The shapes and the options are those of kvx.

    `exact` has other keys, other values, and for each query and token whether to take those.
    """
    queries, heads, dim = np.asarray(q).shape
    tokens = k.shape[0]

    def by_head(x: Any) -> Any:
        """float64 [query heads, tokens, dim]."""
        repeated = np.repeat(np.asarray(x).astype(np.float64), heads // x.shape[1], axis=1)
        return repeated.swapaxes(0, 1)

    def scores_against(keys: Any) -> Any:
        return by_head(np.asarray(q)) @ by_head(keys).swapaxes(1, 2)

    scores = scores_against(k)
    if exact is not None:
        exact_keys, exact_values, is_exact = exact
        scores = np.where(is_exact, scores_against(exact_keys), scores)
    scores *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)

    if mask is not None and tokens:
        mask = np.asarray(mask)[..., -tokens:]
        terms = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        scores[..., tokens - mask.shape[-1] :] += terms
    if causal:
        query_indices = np.arange(tokens - queries, tokens)
        scores[:, np.arange(tokens) > query_indices[:, None]] = -np.inf
    if window is not None and tokens:
        token_positions = np.array([*range(tokens - len(positions)), *positions])
        too_old = token_positions[tokens - queries :, None] - token_positions >= window
        scores[:, too_old & (np.arange(tokens) >= sink_tokens)] = -np.inf

    weights, log_sum_exp = _softmax(scores, sink_logits)
    if exact is None:
        out = weights @ by_head(v)
    else:
        out = (weights * ~is_exact) @ by_head(v) + (weights * is_exact) @ by_head(exact_values)
    return out.swapaxes(0, 1), log_sum_exp.T


def _softmax(scores: Any, sink_logits: Any) -> tuple[Any, Any]:
    """The weights, and the log-sum-exp. A row that sees nothing gets zeros, and -inf."""
    heads, queries, _ = scores.shape
    sinks = np.full((heads, queries, 1), -np.inf)
    if sink_logits is not None:
        sinks[:] = np.asarray(sink_logits, np.float64)[:, None, None]
    scores = np.concatenate([scores, sinks], axis=2)
    greatest = np.maximum(scores.max(-1, keepdims=True), -1e300)
    weights = np.exp(scores - greatest)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        log_sum_exp = greatest + np.log(total)
    return weights[..., :-1], log_sum_exp[..., 0]


def exact_for(queries: int, tokens: int, first: int, last: int, positions: Any = ()) -> Any:
    """Which tokens each query sees unquantized, if all have a copy: bool [queries, tokens]."""
    # The list starts below 0, as there may be more queries than tokens.
    padded = np.array([*range(-queries, tokens - len(positions)), *positions], np.int64)
    query_positions = padded[tokens:, None]
    token_positions = padded[queries:]
    return (np.arange(tokens) < first) | (query_positions - token_positions < last)
