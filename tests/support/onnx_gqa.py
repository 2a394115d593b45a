"""Makes inputs for GroupQueryAttention."""

import numpy as np

from support.onnx_nodes import lengths, make_model, normal

HEADS, KV_HEADS, DIM = 6, 2, 32
POSITIONS = 700


def make_feeds(
    queries, totals, capacity=None, *, dtype=np.float32, packed=False, extras=(), seed=0
):
    """`totals` are the sequences' lengths after the step. Without a capacity, there is no past.

    The extras are "rotary", "partial rotary", "ids", "sinks", "bias" and "broadcast bias".
    """
    random = np.random.default_rng(seed)
    batch, total = len(totals), max(*totals, queries)
    feeds = {"seqlens_k": lengths(*totals) - 1, "total_sequence_length": lengths(total)}
    heads = {"query": HEADS, "key": KV_HEADS, "value": KV_HEADS}
    if packed:
        heads = {"query": sum(heads.values())}
    for name, count in heads.items():
        feeds[name] = normal(random, dtype, batch, queries, count * DIM)
    if capacity is not None:
        for name in "past_key", "past_value":
            feeds[name] = normal(random, dtype, batch, KV_HEADS, capacity, DIM)
    if "rotary" in extras or "partial rotary" in extras:
        angles = random.uniform(0, 7, (POSITIONS, DIM // (2 if "rotary" in extras else 4)))
        feeds["cos_cache"] = np.cos(angles).astype(dtype)
        feeds["sin_cache"] = np.sin(angles).astype(dtype)
    if "ids" in extras:
        feeds["position_ids"] = random.integers(0, POSITIONS - queries, (batch, queries))
    if "sinks" in extras:
        feeds["head_sink"] = 2 * normal(random, dtype, HEADS)
    if "bias" in extras:
        feeds["attention_bias"] = normal(random, dtype, batch, HEADS, queries, total)
    if "broadcast bias" in extras:
        feeds["attention_bias"] = normal(random, dtype, 1, 1, queries, total)
    return feeds


def with_heads(feeds, **attributes):
    """Adds the attributes that go with these feeds."""
    rotary = {"do_rotary": 1} if "cos_cache" in feeds else {}
    return {"num_heads": HEADS, "kv_num_heads": KV_HEADS} | rotary | attributes


def make_gqa(feeds, **attributes):
    return make_model("GroupQueryAttention", feeds, **with_heads(feeds, **attributes))
