"""Attention in numpy and float64, from its definition. It uses nothing of kvx."""

import numpy as np


def attention(
    q,
    k,
    v,
    causal=True,
    scale=None,
    mask=None,
    softcap=None,
    sink_logits=None,
    window=None,
    sink_tokens=0,
    positions=(),
    exact=None,
    alibi=None,
):
    """Returns the output [queries, heads, dim] and the log-sum-exp [queries, heads].

    The tensors are [tokens, heads, dim], and the queries belong to the last tokens. `positions`
    are those of the last tokens, where they differ from their indices, as in a draft tree. `exact`
    holds unquantized keys and values, and a [queries, tokens] mask of where they are used.
    """
    queries, heads, dim = q.shape
    tokens = k.shape[0]
    q = _heads_first(q, heads)
    exact_k, exact_v, is_exact = exact or (None, None, None)

    scores = q @ _heads_first(k, heads).swapaxes(1, 2)
    if exact:
        exact_scores = q @ _heads_first(exact_k, heads).swapaxes(1, 2)
        scores = np.where(is_exact, exact_scores, scores)
    scores *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)

    if alibi is not None and tokens > 0:
        distances = np.abs(_ages(queries, tokens, positions))
        scores -= alibi_slopes(heads, alibi)[:, None, None] * distances
    if mask is not None and tokens > 0:
        _add_mask(scores, np.asarray(mask))
    if causal:
        own_token = np.arange(tokens - queries, tokens)
        scores[:, np.arange(tokens) > own_token[:, None]] = -np.inf
    if window is not None and tokens > 0:
        is_sink = np.arange(tokens) < sink_tokens
        scores[:, (_ages(queries, tokens, positions) >= window) & ~is_sink] = -np.inf

    weights, lse = _softmax(scores, sink_logits)
    if exact:
        out = (weights * ~is_exact) @ _heads_first(v, heads)
        out += (weights * is_exact) @ _heads_first(exact_v, heads)
    else:
        out = weights @ _heads_first(v, heads)
    return out.swapaxes(0, 1), lse.T


def alibi_slopes(heads, greatest_bias):
    """Returns the slopes for a power of 2, and then every second one for twice as many heads."""
    most = 2 ** int(np.log2(heads))
    own, doubled = (2.0 ** (-greatest_bias * np.arange(1, n + 1) / n) for n in (most, 2 * most))
    return np.concatenate([own, doubled[::2]])[:heads]


def exact_for(queries, tokens, first, last, positions=()):
    """Returns a [queries, tokens] mask of the first and the latest tokens, as each query counts."""
    return (np.arange(tokens) < first) | (_ages(queries, tokens, positions) < last)


def _heads_first(x, query_heads):
    """Returns [query_heads, tokens, dim] in float64, with each KV head repeated for its group."""
    x = np.asarray(x).astype(np.float64)
    return np.repeat(x, query_heads // x.shape[1], axis=1).swapaxes(0, 1)


def _ages(queries, tokens, positions):
    """Returns how many positions each token lies before each query, as [queries, tokens]."""
    token_positions = np.array([*range(tokens - len(positions)), *positions], np.int64)
    # Where there are more queries than tokens, the first queries come before token 0.
    padded = np.concatenate([np.arange(-queries, 0), token_positions])
    query_positions = padded[tokens:]
    return query_positions[:, None] - token_positions


def _add_mask(scores, mask):
    """Applies a boolean or additive mask, whose last column belongs to the last token."""
    width = min(mask.shape[-1], scores.shape[-1])
    mask = mask[..., mask.shape[-1] - width :]
    if mask.dtype == bool:
        mask = np.where(mask, 0, -np.inf)
    scores[..., scores.shape[-1] - width :] += mask.astype(np.float64)


def _softmax(scores, sink_logits):
    """Returns the tokens' weights and the log-sum-exp. A query that sees nothing gets zeros."""
    # A sink logit is one more score, which takes its share of the weight and has no value.
    sink_scores = np.full((*scores.shape[:2], 1), -np.inf)
    if sink_logits is not None:
        sink_scores[:] = np.asarray(sink_logits, np.float64)[:, None, None]
    scores = np.concatenate([scores, sink_scores], axis=-1)

    greatest = scores.max(axis=-1, keepdims=True)
    greatest[greatest == -np.inf] = 0
    terms = np.exp(scores - greatest)
    total = terms.sum(axis=-1, keepdims=True)
    weights = terms[..., :-1] / np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        lse = greatest + np.log(total)
    return weights, lse[..., 0]
