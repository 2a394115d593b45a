"""What the ONNX Runtime library refuses when a model loads, and when it is given bad input."""

import re

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from support.onnx_gqa import DIM, HEADS, KV_HEADS, POSITIONS, make_feeds, make_gqa
from support.onnx_nodes import WITH_PRESENT, lengths, load, make_model, run_in_place, since

pytestmark = since(32)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def kvx_error(words):
    return pytest.raises(Exception, match=f"kvx: .*{re.escape(words)}")


def changed(feeds, changes):
    """A change to None removes the feed."""
    return {name: x for name, x in (feeds | changes).items() if x is not None}


def pasts(*shape, dtype=np.float32):
    return dict.fromkeys(["past_key", "past_value"], zeros(*shape, dtype=dtype))


@pytest.mark.parametrize(
    ("changes", "attributes", "named"),
    [
        ({}, {"k_quant_type": "PER_TENSOR"}, "k_quant_type=PER_TENSOR"),
        ({}, {"v_quant_type": "PER_CHANNEL"}, "v_quant_type=PER_CHANNEL"),
        ({}, {"kv_cache_bit_width": 8}, "kv_cache_bit_width=8"),
        (pasts(1, dtype=np.int8), {}, "past_key of type int8 with a float32 query"),
        ({"k_scale": zeros(1)}, {}, "the input k_scale"),
        ({"v_scale": zeros(1)}, {}, "the input v_scale"),
        ({"q_norm_weight": zeros(DIM)}, {}, "the input q_norm_weight"),
        ({"k_norm_weight": zeros(DIM)}, {}, "the input k_norm_weight"),
        ({}, {"qk_output": 1, "outputs": [*WITH_PRESENT, "scores"]}, "qk_output=1"),
        ({}, {"local_window_size": 0}, "local_window_size=0"),
        ({}, {"softcap": -1.0}, "softcap=-1"),
    ],
)
def test_group_query_attention_is_refused_by_name_at_load(changes, attributes, named):
    model = make_gqa(changed(make_feeds(1, [3], 4), changes), **attributes)
    with kvx_error(f"GroupQueryAttention 'layer': {named} is not served. Load this model without"):
        load(model)


def test_other_types_are_refused_by_name_at_load():
    with kvx_error("query of type bfloat16 is not served"):
        load(make_gqa(make_feeds(1, [3], 4, dtype=ml_dtypes.bfloat16)))
    feeds = dict.fromkeys("QKV", zeros(1, dtype=np.float64))
    with kvx_error("Q of type float64 is not served"):
        load(make_model("Attention", feeds, ["Y"]))
    feeds = dict.fromkeys("QKV", zeros(1)) | {"attn_mask": zeros(1, dtype=np.int32)}
    with kvx_error("attn_mask of type int32 is not served"):
        load(make_model("Attention", feeds, ["Y"]))


def test_a_softmax_in_float64_is_refused_at_load():
    with kvx_error("softmax_precision=DOUBLE is not served"):
        load(make_model("Attention", dict.fromkeys("QKV", zeros(1)), ["Y"], softmax_precision=11))


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({}, {"num_heads": 5}, "num_heads is 5 but must be a multiple of kv_num_heads, 2"),
        ({}, {"kv_num_heads": 0}, "kv_num_heads is 0 but must be from 1"),
        ({}, {"do_rotary": 1}, "give cos_cache and sin_cache"),
        ({}, {"rotary_interleaved": 2}, "rotary_interleaved is 2 but must be 0 or 1"),
        ({}, {"causal": 0, "local_window_size": 4}, "local_window_size is 4 but must be -1"),
        ({}, {"sliding_window_cache": 1}, "give local_window_size"),
        ({"query_seqlens": lengths(1)}, {"causal": 0}, "causal must be 1"),
        ({"value": None}, {}, "only one of key and value"),
        ({"past_key": None}, {}, "only one of past_key and past_value"),
    ],
)
def test_a_node_that_makes_no_sense_fails_at_load(changes, attributes, message):
    model = make_gqa(changed(make_feeds(1, [3], 4), changes), **attributes)
    with kvx_error(message):
        load(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": zeros(2, HEADS * DIM)}, "query has shape (2, 192) but must be (batch, tokens,"),
        ({"query": zeros(2, 2, 100)}, "its last axis must hold 6 heads"),
        ({"query": zeros(2, 2, 0)}, "its last axis must hold 6 heads"),
        ({"query": zeros(*[1] * 17)}, "a tensor has 17 axes"),
        ({"key": zeros(2, 3, KV_HEADS * DIM)}, "key has shape (2, 3, 64) but must be"),
        ({"value": zeros(1, 2, KV_HEADS * DIM)}, "value has shape (1, 2, 64) but must be"),
        ({"past_key": zeros(2, KV_HEADS, 8, 16)}, "past_key has shape (2, 2, 8, 16)"),
        ({"past_value": zeros(2, KV_HEADS, 7, DIM)}, "past_value has shape (2, 2, 7, 32)"),
        ({"seqlens_k": lengths(5)}, "seqlens_k has shape (1) but must be (2)"),
        ({"seqlens_k": lengths(5, -1)}, "seqlens_k[1] is -1 but must be at least 1"),
        ({"seqlens_k": lengths(5, 0)}, "seqlens_k[1] is 0 but must be at least 1"),
        ({"seqlens_k": lengths(8, 3)}, "seqlens_k[0] is 8 but present_key has room for 8"),
        ({"seqlens_k": lengths(2**31 - 1, 3)}, "but past_key has room for 8"),
        ({"total_sequence_length": lengths(2)}, "must be less than total_sequence_length, 2"),
        ({"total_sequence_length": lengths(0)}, "total_sequence_length is 0"),
        ({"total_sequence_length": lengths(2**31 - 1)}, "but must be from 1 to 10"),
        ({"total_sequence_length": lengths()}, "total_sequence_length has shape (0)"),
        ({"cos_cache": zeros(POSITIONS)}, "cos_cache has shape (700)"),
        ({"sin_cache": zeros(5, DIM // 2)}, "sin_cache has shape (5, 16)"),
        (dict.fromkeys(["cos_cache", "sin_cache"], zeros(9, 17)), "have at most 16 pairs"),
        (dict.fromkeys(["cos_cache", "sin_cache"], zeros(5, 16)), "seqlens_k gives the position 5"),
        ({"position_ids": np.array([[0, 1], [2, POSITIONS]])}, "gives the position 700"),
        ({"position_ids": np.array([[0, -1], [2, 3]])}, "gives the position -1"),
        ({"position_ids": np.array([[0, 1]])}, "position_ids has shape (1, 2)"),
        ({"position_ids": zeros(2, 3, dtype=np.int64)}, "position_ids has shape (2, 3)"),
        ({"attention_bias": zeros(2, 6)}, "attention_bias has shape (2, 6)"),
        ({"attention_bias": zeros(2, 2, 2, 6)}, "attention_bias has shape (2, 2, 2, 6)"),
        ({"attention_bias": zeros(1, 1, 2, 5)}, "needs a column for each of 6 tokens"),
        ({"head_sink": zeros(2)}, "head_sink has shape (2) but must be (heads) = (6)"),
        ({"query_seqlens": lengths(1)}, "query_seqlens has shape (1)"),
        ({"query_seqlens": lengths(1, 3)}, "query_seqlens[1] is 3 but must be from 0 to 2"),
        ({"query_seqlens": lengths(-1, 2)}, "query_seqlens[0] is -1"),
    ],
)
def test_bad_input_to_group_query_attention_changes_nothing(changes, message):
    feeds = make_feeds(2, [6, 4], 8, extras=["rotary"]) | changes
    before = feeds["past_key"].copy()
    with kvx_error(message):
        run_in_place(load(make_gqa(feeds)), feeds)
    np.testing.assert_array_equal(feeds["past_key"], before)


def test_a_sliding_window_cache_must_hold_the_window():
    feeds = make_feeds(1, [20], 7)
    with kvx_error("past_key has room for 7 tokens but must hold local_window_size, 8"):
        load(make_gqa(feeds, local_window_size=8, sliding_window_cache=1)).run(None, feeds)


def test_a_longer_present_must_not_lie_over_its_past():
    feeds = make_feeds(1, [5], 4)
    memory = zeros(1, KV_HEADS, 5, DIM)
    session = load(make_gqa(feeds))
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    binding.bind_input("past_key", "cpu", 0, np.float32, (1, KV_HEADS, 4, DIM), memory.ctypes.data)
    binding.bind_ortvalue_output("present_key", onnxruntime.OrtValue.ortvalue_from_numpy(memory))
    with kvx_error("past_key has room for 4 tokens and overlaps its present, which has 5"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Q": zeros(2, 3, 32)}, "set the attributes q_num_heads and kv_num_heads"),
        ({"Q": zeros(2, 4)}, "Q has shape (2, 4) but must be"),
        ({"Q": zeros(2, 3, 3, 8)}, "Q has 3 heads but must have a multiple of K's 2"),
        ({"K": zeros(2, 0, 5, 8)}, "K has shape (2, 0, 5, 8) but needs a head"),
        ({"K": zeros(2, 2, 5, 4)}, "K, split into heads, has shape (2, 5, 2, 4)"),
        ({"V": zeros(2, 2, 6, 8)}, "V, split into heads, has shape (2, 6, 2, 8)"),
        ({"V": zeros(2, 2, 5, 4096)}, "a size from 1 to 2048"),
        ({"attn_mask": zeros(2, 5)}, "attn_mask has shape (2, 5) but must broadcast"),
        ({"attn_mask": zeros(3, 6)}, "attn_mask has shape (3, 6) but must broadcast"),
        ({"attn_mask": zeros(1, 1, 1, 3, 5)}, "but must broadcast"),
        ({"attn_mask": zeros(3, 1)}, "could be either broadcast or padded"),
        (pasts(1, 2, 4, 8), "past_key has shape (1, 2, 4, 8)"),
        (pasts(2, 2, 4, 8) | {"past_value": zeros(2, 2, 3, 8)}, "past_value has shape (2, 2, 3,"),
        ({"nonpad_kv_seqlen": np.array([5])}, "nonpad_kv_seqlen has shape (1)"),
        ({"nonpad_kv_seqlen": np.array([5, 6])}, "nonpad_kv_seqlen[1] is 6"),
        ({"nonpad_kv_seqlen": np.array([-1, 5])}, "nonpad_kv_seqlen[0] is -1"),
        (pasts(2, 2, 4, 8) | {"nonpad_kv_seqlen": np.array([5, 5])}, "Give one of them"),
    ],
)
def test_bad_input_to_attention(changes, message):
    feeds = {"Q": zeros(2, 4, 3, 8), "K": zeros(2, 2, 5, 8), "V": zeros(2, 2, 5, 8)} | changes
    with kvx_error(message):
        load(make_model("Attention", feeds, ["Y"], 24)).run(None, feeds)
