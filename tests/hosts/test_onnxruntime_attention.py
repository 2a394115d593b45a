"""ONNX's Attention through the ONNX Runtime library, against ONNX's cases, a model and stock."""

import collections
import importlib

import numpy as np
import pytest
from onnx.backend.test.case import node as node_cases
from support.onnx_model import assert_near, attention, merge_heads
from support.onnx_nodes import RELEASE, load, make_model, normal, since

pytestmark = since(23)
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])
HEADS, KV_HEADS, DIM, VALUE_DIM = 4, 2, 24, 40


def onnx_cases():
    """Importing this module makes its cases. ONNX's own collector takes seconds, for all others."""
    importlib.import_module("onnx.backend.test.case.node.attention")
    return [x for x in node_cases._NodeTestCases if x.model.graph.node[0].op_type == "Attention"]


def reasons_to_refuse(case):
    node = case.model.graph.node[0]
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    query_type = case.data_sets[0][0][0].dtype.name
    reasons = {
        f"Q of type {query_type}": query_type not in ("float32", "float16"),
        "the output qk_matmul_output": len(node.output) == 4,
        "softmax_precision=DOUBLE": attributes.get("softmax_precision") == 11,
    }
    return [reason for reason, applies in reasons.items() if applies]


@since(32)
def test_the_node_cases_of_onnx(capfd):
    counts = collections.Counter()
    for case in onnx_cases():
        is_ours = case.model.opset_import[0].version <= 24
        if is_ours and (reasons := reasons_to_refuse(case)):
            with pytest.raises(Exception, match=f"kvx: Attention '': {reasons[0]} is not served"):
                load(case.model)
            counts[reasons[0]] += 1
            continue
        inputs, expected = case.data_sets[0]
        names = [value.name for value in case.model.graph.input]
        results = load(case.model, verbose=True).run(None, dict(zip(names, inputs, strict=True)))
        assert ("kvx ran Attention" in capfd.readouterr().err) == is_ours, case.name
        counts["served" if is_ours else "stock"] += 1
        if is_ours:
            for result, wanted in zip(results, expected, strict=True):
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
                np.testing.assert_allclose(result, wanted, case.rtol, case.atol, err_msg=case.name)
    print(dict(counts))
    assert counts["served"] >= 60


def make_feeds(queries, tokens, past=None, dtype=np.float32, flat=False, batch=3):
    random = np.random.default_rng(0)
    feeds = {
        "Q": normal(random, dtype, batch, HEADS, queries, DIM),
        "K": normal(random, dtype, batch, KV_HEADS, tokens, DIM),
        "V": normal(random, dtype, batch, KV_HEADS, tokens, VALUE_DIM),
    }
    if flat:
        feeds = {name: merge_heads(x) for name, x in feeds.items()}
    if past is not None:
        feeds["past_key"] = normal(random, dtype, batch, KV_HEADS, past, DIM)
        feeds["past_value"] = normal(random, dtype, batch, KV_HEADS, past, VALUE_DIM)
    return feeds


def check(feeds, *, with_stock=False, with_present=None, **attributes):
    if feeds["Q"].ndim == 3:
        attributes |= {"q_num_heads": HEADS, "kv_num_heads": KV_HEADS}
    if with_present is None:
        with_present = "past_key" in feeds
    outputs = ["Y", "present_key", "present_value"] if with_present else ["Y"]
    opset = 24 if "nonpad_kv_seqlen" in feeds else 23
    model = make_model("Attention", feeds, outputs, opset, **attributes)
    out, *presents = load(model).run(None, feeds)
    expected, *expected_presents = attention(feeds, **attributes)
    assert_near(out, expected)
    for present, wanted in zip(presents, expected_presents, strict=with_present):
        np.testing.assert_array_equal(present, wanted, strict=True)
    # Older releases align causal queries otherwise than the standard does.
    if with_stock and RELEASE >= 32:
        error = 2e-5 if out.dtype == np.float32 else 8e-3  # Stock keeps its scores in float16.
        np.testing.assert_allclose(out, load(model, stock=True).run(None, feeds)[0], error, error)


@DTYPES
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize(
    "sizes",
    [(70, 70), (5, 40), (40, 5), (1, 1, 600), (33, 33, 90), (4, 9, 20), (9, 4, 20), (6, 6, 0)],
)
def test_any_numbers_of_queries_and_tokens(sizes, is_causal, flat, dtype):
    check(make_feeds(*sizes, dtype=dtype, flat=flat), is_causal=is_causal, with_stock=True)


@DTYPES
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("is_bool", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(7, 50), (HEADS, 7, 50), (3, 1, 7, 50), (3, HEADS, 7, 50), (3, 1, 1, 50), (50,), (7, 45)],
)
def test_masks_broadcast_and_are_padded(shape, is_bool, is_causal, dtype):
    mask = normal(np.random.default_rng(1), dtype, *shape)
    feeds = make_feeds(7, 7, 43, dtype) | {"attn_mask": mask > 0 if is_bool else mask}
    stock_takes_it = shape[-2:] == (7, 50)
    check(feeds, is_causal=is_causal, softcap=2.0, scale=0.3, with_stock=stock_takes_it)


@pytest.mark.parametrize("hidden", [False, np.float32(-np.inf)])
def test_a_query_that_sees_nothing_gets_zeros(hidden):
    mask = np.ones((6, 9), type(hidden))
    mask[2] = hidden
    check(make_feeds(6, 9) | {"attn_mask": mask}, with_stock=True)


def test_the_lowest_finite_mask_hides_nothing_if_every_token_has_it():
    feeds = make_feeds(2, 9) | {"attn_mask": np.full((2, 9), np.finfo(np.float32).min)}
    (out,) = load(make_model("Attention", feeds, ["Y"])).run(None, feeds)
    means = feeds["V"].mean(2, np.float64, keepdims=True).repeat(HEADS // KV_HEADS, 1)
    assert_near(out, means.repeat(2, 2))


@since(24)
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize("mask_columns", [None, 40, 30])
def test_nonpad_kv_seqlen_ends_each_sequence(mask_columns, queries, is_causal):
    feeds = make_feeds(queries, 40, batch=5)
    feeds["nonpad_kv_seqlen"] = np.array([30, 30, 17, 3, 0])
    if mask_columns:
        random = np.random.default_rng(1)
        feeds["attn_mask"] = normal(random, np.float32, 5, 1, queries, mask_columns)
    check(feeds, is_causal=is_causal, with_stock=mask_columns != 30)


@pytest.mark.parametrize("flat", [False, True])
def test_a_past_and_a_present_do_not_need_each_other(flat):
    check(make_feeds(5, 5, flat=flat), with_present=True)
    check(make_feeds(5, 5, 8, flat=flat), with_present=False)


@pytest.mark.parametrize(("queries", "tokens", "batch"), [(0, 4, 2), (4, 0, 2), (4, 4, 0)])
def test_empty_tensors(queries, tokens, batch):
    check(make_feeds(queries, tokens, batch=batch), is_causal=1, with_present=True)


def test_values_may_have_another_type_than_keys():
    feeds = make_feeds(5, 9)
    check(feeds | {"V": feeds["V"].astype(np.float16)})
