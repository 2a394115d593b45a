"""Caches and sequences filled with random tokens."""

import zlib

import kvx
import numpy as np

from support.model import normal


def filled(tokens, heads=2, dim=32, layers=1, **options):
    """Returns a new cache, and a sequence of it that holds `tokens` random tokens."""
    cache = kvx.Cache(layers, heads, dim, **options)
    seq = cache.sequence()
    step(cache, seq, tokens, seed=0)
    return cache, seq


def step(cache, seq, tokens, seed):
    """Appends random tokens to every layer."""
    for layer in range(cache.layers):
        k, v = (x.shape[1:] for x in seq.read(layer, len(seq), len(seq)))
        seq.append(layer, normal([seed, layer], tokens, *k), normal([seed, layer, 1], tokens, *v))


def compute(cache, tokens, seq=None, chunk=25):
    """Stands in for a model, whose keys depend on all tokens so far. It goes on from `seq`."""
    seq = cache.sequence() if seq is None else seq
    history = [zlib.crc32(np.array(tokens[: i + 1]).tobytes()) for i in range(len(tokens))]
    for start in range(len(seq), len(tokens), chunk):
        for layer in range(cache.layers):
            shape = seq.read(layer, start, start)[0].shape[1:]
            rows = [normal([own, layer], 2, *shape) for own in history[start : start + chunk]]
            seq.append(layer, *np.stack(rows, 1))
    return seq


def quantized(k, v, **options):
    """Returns k and v as storing them gives. test_formats.py checks that with other quantizers."""
    seq = kvx.Cache(1, *k.shape[1:], **options).sequence()
    seq.append(0, k, v)
    return seq.read(0, like=k)
