"""A step by sketches in float64, and a way to see which tokens kvx picks.

No call lists the picks. But they depend only on the keys, so a cache with the same keys and one-hot
values has the same, and its output is the weight that it gives to each token.
"""

from dataclasses import dataclass

import kvx
import numpy as np

from support import model

TILE = 64
# The logarithm of an estimated weight is off by up to 0.06 for the rough exponential. A factor that
# rounds the other way than here adds its unit, of up to 0.02, times a code.
ESTIMATE_ERROR = 0.06 + 3 * 0.02
# A tile's mean value, of up to about 0.5 here, is rounded to 1/254 of that. The tail is under half
# of the weight. Tiles of a few tokens have larger means, but also more of them, which evens out.
MEAN_VALUE_ERROR = 1e-3


def tiles_of(tokens, block_size):
    """Returns the slices of the tiles of the full blocks."""
    return [
        slice(block + first, block + min(first + TILE, block_size))
        for block in range(0, tokens - block_size + 1, block_size)
        for first in range(0, block_size, TILE)
    ]


def sketched(keys, block_size, q):
    """Returns the keys as each query head sees their sketches, as [tokens, query heads, dim]."""
    keys = np.repeat(np.asarray(keys, "d"), q.shape[1] // keys.shape[1], 1)
    for tile in tiles_of(len(keys), block_size):
        own = keys[tile]
        ranges = np.maximum(np.ptp(own, axis=0), 1e-300)
        codes = np.floor((own - own.min(0)) * 4 / ranges).clip(0, 3)
        centred = codes - codes.mean(0)
        fractions, exponents = np.frexp((centred * own).mean(0) / np.maximum(codes.var(0), 1e-300))
        steps = np.ldexp(np.round(fractions * 16) / 16, exponents)
        offsets = own.mean(0) - codes.mean(0) * steps
        # The query times the steps is rounded to whole numbers, at a length of 127.
        units = np.linalg.norm(q[0] * steps, axis=1, keepdims=True) / 127
        keys[tile] = offsets + codes * np.round(q[0] * steps / units) * units / q[0]
    return keys


def dense_weights(q, keys, **options):
    """Returns the softmax as [query heads, tokens], and its log-sum-exp."""
    out, lse = model.attention(q, keys, np.eye(len(keys))[:, None], **options)
    return out[0], lse[0]


def are_ends(tokens, block_size, sparse, padding):
    """Returns a mask of the first blocks after the padding, and of the last blocks."""
    blocks = np.arange(tokens) // block_size
    first_local = tokens // block_size - -(-sparse.local_tokens // block_size)
    last_init = (padding + sparse.init_tokens - 1) // block_size if sparse.init_tokens else -1
    return (blocks >= first_local) | (blocks >= padding // block_size) & (blocks <= last_init)


@dataclass
class Seen:
    """What kvx made of a query. Both weights are [query heads, tokens]."""

    weights: np.ndarray  # with the tail's, which a tile's tokens share alike
    tail: np.ndarray
    lse: np.ndarray
    is_read: np.ndarray  # [KV heads, tokens]


def observe(keys, block_size, sparse, q, **options):
    """Returns what a step over these keys does."""
    tokens, kv_heads, dim = keys.shape
    settings = {"format": "float32", "block_size": block_size, "precision": "exact"}
    seq = kvx.Cache(1, kv_heads, dim, value_dim=tokens, sparse=sparse, **settings).sequence()
    one_hot = np.broadcast_to(np.eye(tokens, dtype="f")[:, None], (tokens, kv_heads, tokens))
    seq.append(0, np.asarray(keys, "f"), one_hot)
    weights, lse = (x[0].astype("d") for x in seq.attend(0, q, return_lse=True, **options))

    exact, exact_lse = dense_weights(q, keys, **options)
    exact *= np.exp(exact_lse - lse)[:, None]
    tail, is_read = np.zeros_like(weights), np.ones(weights.shape, bool)
    for tile in tiles_of(tokens, block_size):
        for rows in np.split(np.arange(len(weights)), kv_heads):
            own = weights[rows, tile]
            if not np.allclose(own, exact[rows, tile], rtol=1e-4, atol=1e-30):
                tail[rows, tile] = own.min(1, keepdims=True)
                is_read[rows, tile] = (own > tail[rows, tile] * (1 + 1e-5)).any(0)
    np.testing.assert_allclose(weights, exact * is_read + tail, rtol=1e-4, atol=1e-9)
    return Seen(weights, tail, lse, is_read[:: len(weights) // kv_heads])


def assert_follows_the_sketches(seen, keys, block_size, sparse, q, padding=0, **options):
    """Checks the picks and the tail. It leaves out the tiles that were read whole."""
    tokens, kv_heads, _ = keys.shape
    is_end = are_ends(tokens, block_size, sparse, padding)
    estimated = sketched(keys, block_size, q)
    estimated[is_end] = np.repeat(keys, q.shape[1] // kv_heads, 1)[is_end]
    shares, lse = dense_weights(q, estimated, **options)
    ratings = shares.reshape(kv_heads, -1, tokens).max(1)
    margin = np.exp(ESTIMATE_ERROR)
    for is_read, rating in zip(seen.is_read, ratings, strict=True):
        unwanted = np.sort(rating[~is_end])[::-1][sparse.pick_tokens]
        bar = min(sparse.threshold / (tokens - padding), unwanted)
        assert is_read[is_end | (rating > bar * margin)].all()
        for tile in tiles_of(tokens, block_size):
            assert is_read[tile].all() or (rating[tile][is_read[tile]] > bar / margin).all()

    is_left = np.repeat(~seen.is_read, len(shares) // kv_heads, 0)
    tail = shares * is_left * np.exp(lse - seen.lse)[:, None]
    for tile in tiles_of(tokens, block_size):
        found, expected = seen.tail[:, tile].sum(1), tail[:, tile].sum(1)
        np.testing.assert_allclose(found, expected, rtol=margin - 1, atol=1e-9)


def check_step(cache, seq, layer, q, sparse, results=None, padding=0, **options):
    """Checks a step in which no head is dense, and returns what it saw.

    It runs the step unless given its `results`. The cache's precision must be "exact".
    """
    stored_keys, values = model.stored(cache, seq, layer)
    # These are rounded as the sketches had them, so that a key between two codes gets the same.
    keys = np.asarray(seq.read(layer)[0])
    np.testing.assert_allclose(keys, stored_keys, atol=1e-5)
    if exact := model.exact_part(cache, seq, layer, 1):
        is_exact = exact[2][0, :, None, None]
        keys, values = np.where(is_exact, exact[0], keys), np.where(is_exact, exact[1], values)
    seen = observe(keys, cache.block_size, sparse, q, **options)
    assert_follows_the_sketches(seen, keys, cache.block_size, sparse, q, padding, **options)

    out, lse = results or seq.attend(layer, q, return_lse=True, **options)
    assert (np.asarray(seq.tokens_read(layer)) < len(keys)).all()
    values = np.repeat(values, q.shape[1] // values.shape[1], 1)
    allowed = model.tolerance(cache.buffers(layer).key_format)
    expected = np.einsum("ht,thd->hd", seen.weights, values)
    model.assert_close([out[0]], [expected], allowed + MEAN_VALUE_ERROR)
    model.assert_close([lse[0]], [seen.lse], allowed)
    return seen
