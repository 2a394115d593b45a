"""A float64 model of ONNX Runtime's two attention operators, and how near kvx must come to it."""

import numpy as np

from support.tolerances import tolerance

# Rounding a result to float16, which has 11 significant bits, changes it by this much at most.
_HALF_ROUNDING = 2**-11
# A key that is rotated in float32 may round to the float16 beside the model's. That moves one
# product in a score by 2**-10, and the score, which is scaled down, by less.
_HALF_KEYS = 2**-11


def assert_near(actual, expected, rotated=False):
    assert actual.shape == expected.shape
    absolute = relative = tolerance("float32")
    if actual.dtype == np.float16:
        relative += _HALF_ROUNDING
        absolute += _HALF_KEYS * rotated
    np.testing.assert_allclose(actual.astype(np.float64), expected, relative, absolute, False)


def split_heads(x, heads):
    """Turns (batch, tokens, heads * dim) into (batch, heads, tokens, dim)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x):
    batch, heads, tokens, dim = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * dim)


def attend(q, k, v, visible, bias=0.0, scale=None, softcap=0.0, sinks=None):
    """Takes (heads, tokens, dim) of one sequence. A query that sees nothing gets zeros."""
    k, v = (np.repeat(x.astype(np.float64), len(q) // len(k), 0) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(1, 2)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = np.where(visible, np.exp(scores + bias), 0)
    sums = weights.sum(-1, keepdims=True)
    if sinks is not None:
        sums += np.exp(sinks.astype(np.float64))[:, None, None]
    return weights @ v / np.where(sums == 0, 1, sums)


def attention(feeds, is_causal=0, q_num_heads=None, kv_num_heads=None, **scores):
    """Returns the output and the two presents of ONNX's Attention."""
    q, k, v = feeds["Q"], feeds["K"], feeds["V"]
    if q.ndim == 3:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past = 0
    if "past_key" in feeds:
        past = feeds["past_key"].shape[2]
        k = np.concatenate([feeds["past_key"], k], 2)
        v = np.concatenate([feeds["past_value"], v], 2)

    batch, heads, queries, _ = q.shape
    tokens = np.arange(k.shape[2])
    mask = feeds.get("attn_mask", np.zeros(len(tokens)))
    bias = np.full((batch, heads, queries, len(tokens)), -np.inf)
    bias[..., : mask.shape[-1]] = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    out = np.zeros((batch, heads, queries, v.shape[3]))
    for i in range(batch):
        length, start = len(tokens), past
        if "nonpad_kv_seqlen" in feeds:
            length = feeds["nonpad_kv_seqlen"][i]
            start = length - queries
        visible = tokens < length
        if is_causal:
            visible = visible & (tokens <= start + np.arange(queries)[:, None])
        out[i] = attend(q[i], k[i], v[i], visible, bias[i], **scores)
    return merge_heads(out) if feeds["Q"].ndim == 3 else out, k, v


def rotate(x, cos, sin, interleaved):
    """Turns pairs of channels as complex numbers. `cos` and `sin` have a row for each token."""
    pairs = np.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    x = x.astype(np.float64)
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos.astype(np.float64) + 1j * sin)
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def resident_tokens(length, capacity, window):
    """Fills a sliding_window_cache token by token. When it overflows, it keeps only the window."""
    held = 0
    for _ in range(length):
        held = held + 1 if held < capacity else window
    return held


def group_query_attention(feeds, num_heads, kv_num_heads, **attributes):
    """Returns the output, and for each sequence the keys and values that its present must hold."""
    if "key" in feeds:
        q = split_heads(feeds["query"], num_heads)
        k, v = (split_heads(feeds[name], kv_num_heads) for name in ("key", "value"))
    else:
        packed = split_heads(feeds["query"], num_heads + 2 * kv_num_heads)
        q, k, v = np.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    out = np.zeros(q.shape)
    presents = []
    for i in range(len(q)):
        rows, keys, values = _step_sequence(feeds, attributes, i, q[i], k[i], v[i])
        out[i, :, : rows.shape[1]] = rows
        presents.append((keys, values))
    return merge_heads(out), presents


def _step_sequence(feeds, attributes, i, q, k, v):
    length = int(feeds["seqlens_k"].flat[i]) + 1
    is_first = "query_seqlens" not in feeds and q.shape[1] == feeds["total_sequence_length"].item()
    if "query_seqlens" in feeds:
        q, k, v = (x[:, : feeds["query_seqlens"][i]] for x in (q, k, v))
    places = np.arange(q.shape[1]) + (0 if is_first else length - q.shape[1])

    if attributes.get("do_rotary"):
        ids = places
        if "position_ids" in feeds:
            given = feeds["position_ids"]
            ids = given[0, 0] + places if is_first else given[i, : len(places)]
        angles = feeds["cos_cache"][ids], feeds["sin_cache"][ids]
        q = rotate(q, *angles, attributes.get("rotary_interleaved"))
        if k.shape[1]:
            k = rotate(k, *angles, attributes.get("rotary_interleaved")).astype(v.dtype)

    window = attributes.get("local_window_size", -1)
    old = 0 if is_first and k.shape[1] else length - k.shape[1]
    held_before, held_after = old, old + k.shape[1]
    if attributes.get("sliding_window_cache"):
        capacity = feeds["past_key"].shape[2]
        held_before, held_after = (resident_tokens(n, capacity, window) for n in (old, length))
    if held_before:
        k = np.concatenate([feeds["past_key"][i, :, :held_before], k], 1)
        v = np.concatenate([feeds["past_value"][i, :, :held_before], v], 1)

    tokens = old - held_before + np.arange(k.shape[1])
    ages = places[:, None] - tokens
    visible = tokens < length
    if attributes.get("causal", 1):
        visible = visible & (ages >= 0)
    if window > 0:
        visible = visible & ((ages < window) | (places >= length)[:, None])  # Padding has none.
    bias = 0.0
    if "attention_bias" in feeds:
        biases = feeds["attention_bias"]
        bias = biases[i % len(biases)][:, : len(places), tokens]
    sinks = feeds.get("head_sink", np.zeros(len(q)) if attributes.get("smooth_softmax") else None)
    scale, softcap = attributes.get("scale") or None, attributes.get("softcap")
    return (
        attend(q, k, v, visible, bias, scale, softcap, sinks),
        k[:, -held_after:],
        v[:, -held_after:],
    )
