"""A Llama in numpy and float64, with the weights' names of ExecuTorch's. It has no cache."""

import numpy as np

from support.attention import attention

NORM_EPSILON = 1e-5
ROPE_BASE = 10000


def logits(weights, tokens, head_size, windows):
    """Returns [tokens, vocabulary]. `windows` has each layer's window, or None for no window."""
    x = weights["tok_embeddings.weight"][tokens]
    for index, window in enumerate(windows):
        prefix = f"layers.{index}."
        layer = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        x = x + _attend(layer, _norm(x, layer["attention_norm.weight"]), head_size, window)
        x = x + _feed_forward(layer, _norm(x, layer["ffn_norm.weight"]))
    return _norm(x, weights["norm.weight"]) @ weights["output.weight"].T


def _norm(x, weight):
    return weight * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + NORM_EPSILON)


def _rotate(x):
    """Applies RoPE to [tokens, heads, dim], in which neighbouring channels form the pairs."""
    tokens, _, dim = x.shape
    angles = np.arange(tokens)[:, None, None] * ROPE_BASE ** -(np.arange(0, dim, 2) / dim)
    return (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)


def _attend(layer, x, head_size, window):
    def project(name):
        return (x @ layer[f"attention.{name}.weight"].T).reshape(len(x), -1, head_size)

    out, _ = attention(_rotate(project("wq")), _rotate(project("wk")), project("wv"), window=window)
    return out.reshape(len(x), -1) @ layer["attention.wo.weight"].T


def _feed_forward(layer, x):
    gate = x @ layer["feed_forward.w1.weight"].T
    hidden = gate / (1 + np.exp(-gate)) * (x @ layer["feed_forward.w3.weight"].T)
    return hidden @ layer["feed_forward.w2.weight"].T
