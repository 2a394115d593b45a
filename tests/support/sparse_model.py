"""Anchors, block selection and importance in float64."""

import numpy as np


def anchors(keys, block_size, sparse, importance=None):
    """Returns the anchors of the full blocks, as [blocks, anchors, heads, dim]."""
    count, samples = len(keys) // block_size, min(sparse.anchor_samples, block_size)
    shape = count, block_size, keys.shape[1]
    blocks = np.asarray(keys, "d")[: count * block_size].reshape(*shape, keys.shape[2])
    if sparse.anchor == "quest":
        return np.stack([blocks.max(1), blocks.min(1)], 1)
    if sparse.anchor == "max":
        return blocks.max(1, keepdims=True)
    if sparse.anchor == "fixed":
        blocks = blocks[:, np.arange(samples) * block_size // samples]
    if sparse.anchor == "dynamic":
        ranks = np.argsort(-importance[: count * block_size].reshape(shape), 1, kind="stable")
        blocks = np.take_along_axis(blocks, ranks[:, :samples, :, None], 1)
    return blocks.mean(1, keepdims=True)


def scores(q, own_anchors, retrieval):
    """Returns the blocks' scores as [choices, blocks], for a query of [heads, dim]."""
    kv_heads = own_anchors.shape[2]
    by_head = (np.repeat(own_anchors, len(q) // kv_heads, 2) * q.astype("d")).max(1).sum(2).T
    lists = {"layer": 1, "kv_head": kv_heads, "q_head": len(q)}[retrieval]
    return by_head.reshape(lists, -1, by_head.shape[1]).sum(1)


def choose(block_scores, tokens, block_size, sparse):
    """Returns the blocks that each choice attends to, or None if the budget covers them all."""
    budgets = sparse.init_tokens, sparse.pick_tokens, sparse.local_tokens
    first, picks, last = (-(-budget // block_size) for budget in budgets)
    local = tokens // block_size - last
    if first + picks >= local:
        return None
    best = first + np.argsort(-block_scores[:, first:local], 1, kind="stable")[:, :picks]
    return np.array(
        [[*range(first), *sorted(own), *range(local, -(-tokens // block_size))] for own in best]
    )


def mask_of(chosen, heads, tokens, block_size):
    """Returns the [heads, 1, tokens] mask that shows only the chosen blocks."""
    seen = np.array([np.isin(np.arange(tokens) // block_size, own) for own in chosen])
    return np.repeat(seen, heads // len(chosen), 0)[:, None]


def importance(q, k, mask=None):
    """Returns each token's total weight in causal attention, as [tokens, KV heads]."""
    (queries, heads, dim), (tokens, kv_heads, _) = q.shape, k.shape
    keys = np.repeat(np.asarray(k, "d"), heads // kv_heads, 1)
    weights = np.exp(np.einsum("qhd,thd->hqt", q.astype("d"), keys) / dim**0.5)
    weights *= np.arange(tokens) <= np.arange(tokens - queries, tokens)[:, None]
    weights *= 1 if mask is None else mask
    weights /= np.maximum(weights.sum(2, keepdims=True), 1e-300)
    return weights.sum(1).reshape(kv_heads, -1, tokens).sum(1).T
