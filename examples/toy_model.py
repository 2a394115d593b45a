"""A tiny transformer with random weights, in numpy. Its attention is whatever the caller passes."""

from collections.abc import Callable

import numpy as np

VOCABULARY, LAYERS, QUERY_HEADS, KV_HEADS, DIM = 24, 2, 4, 2, 32
WIDTH = QUERY_HEADS * DIM

# Takes (layer, q, k, v), each [tokens, heads, dim], and returns the attention's output.
Attend = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_rng = np.random.default_rng(0)


def _weights(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5


_EMBEDDING, _HEAD = _weights(VOCABULARY, WIDTH) * 10, _weights(WIDTH, VOCABULARY)
_QKV = _weights(LAYERS, WIDTH, (QUERY_HEADS + 2 * KV_HEADS) * DIM)
_OUT = _weights(LAYERS, WIDTH, WIDTH)


def _rope(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    angles = positions[:, None, None] * 100.0 ** -np.linspace(0, 1, DIM // 2)
    return (x.view(np.complex64) * np.exp(1j * angles)).astype(np.complex64).view(np.float32)


def logits(tokens: list[int], positions: np.ndarray, attend: Attend) -> np.ndarray:
    x = _EMBEDDING[tokens]
    for layer in range(LAYERS):
        qkv = (x / x.std(-1, keepdims=True) @ _QKV[layer]).reshape(len(x), -1, DIM)
        q, k, v = np.split(qkv, [QUERY_HEADS, QUERY_HEADS + KV_HEADS], axis=1)
        out = attend(layer, 3 * _rope(q, positions), _rope(k, positions), v)
        x = x + 2 * out.reshape(len(x), WIDTH) @ _OUT[layer]
    return x @ _HEAD


def guesses(token: int) -> list[int]:
    """A draft model: the likeliest next tokens, going by the last one alone."""
    return np.argsort(-_EMBEDDING[token] @ _HEAD).tolist()
