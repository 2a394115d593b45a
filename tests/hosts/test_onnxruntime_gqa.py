"""GroupQueryAttention through the ONNX Runtime library, against a float64 model and stock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.onnx_gqa import DIM, KV_HEADS, make_feeds, make_gqa, with_heads
from support.onnx_model import assert_near, group_query_attention
from support.onnx_nodes import RELEASE, lengths, load, run_in_place, since

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])
# Stock rounds rotated queries to float16, and on some CPUs its scores and weights too.
STOCK_ERRORS = {"float32": 2e-5, "float16": 8e-3}


def check(feeds, *, in_place=False, with_stock=True, **attributes):
    """Runs one step, compares it with the model and with stock, and returns its outputs."""
    model = make_gqa(feeds, **attributes)
    if RELEASE < 24 and "local_window_size" in attributes:
        attributes["local_window_size"] += 1  # It left out the query's own token.
    expected, presents = group_query_attention(feeds, **with_heads(feeds, **attributes))

    def run(session):
        copies = {name: x.copy() for name, x in feeds.items()}
        return run_in_place(session, copies) if in_place else session.run(None, copies)

    results = run(load(model))
    out, keys, values = results
    assert_near(out, expected, rotated="cos_cache" in feeds)
    for i, (expected_keys, expected_values) in enumerate(presents):
        held = expected_keys.shape[1]
        last_place = np.finfo(keys.dtype).eps
        np.testing.assert_allclose(keys[i, :, :held], expected_keys, last_place, 1e-6)
        np.testing.assert_array_equal(values[i, :, :held], expected_values)
        if not in_place:
            assert not keys[i, :, held:].any() and not values[i, :, held:].any()
    if with_stock:
        # Padding's outputs are not specified, and with a window stock's own kernels differ there.
        with_padding = RELEASE >= 32 and "local_window_size" not in attributes
        compare_with_stock(feeds, results, run(load(model, stock=True)), presents, with_padding)
    return results


def compare_with_stock(feeds, results, stock, presents, with_padding):
    assert [x.shape for x in results] == [x.shape for x in stock]
    error = STOCK_ERRORS[results[0].dtype.name]
    valid = feeds.get("query_seqlens", feeds["seqlens_k"].ravel() + 1)
    for i, (keys, _) in enumerate(presents):
        rows = None if with_padding else valid[i]
        np.testing.assert_allclose(results[0][i, :rows], stock[0][i, :rows], error, error)
        for ours, theirs in zip(results[1:], stock[1:], strict=True):
            held = keys.shape[1]
            np.testing.assert_allclose(ours[i, :, :held], theirs[i, :, :held], error, error)


# Each is the number of queries, the lengths after the step, and the past's capacity.
STEPS = {
    "first prompt": (40, [40], 0),
    "no past": (9, [9, 9], None),
    "padded prompts": (24, [24, 3, 17, 17], 30),
    "one-token prompts": (1, [1, 1], 4),
    "later prompt": (19, [70], 90),
    "decode into a longer present": (1, [300], 299),
    "decode a ragged batch": (1, [33, 600, 33, 2], 640),
}


def feature(name, *extras, release=0, packed=False, **attributes):
    options = {"extras": extras, "packed": packed}
    return pytest.param(options, attributes, id=name, marks=since(release))


FEATURES = [
    feature("plain"),
    feature("packed", packed=True),
    feature("rotary", "rotary"),
    feature("packed rotary", "rotary", packed=True),
    feature("interleaved", "rotary", rotary_interleaved=1),
    feature("partial", "partial rotary"),
    feature("partial interleaved", "partial rotary", rotary_interleaved=1),
    feature("ids", "rotary", "ids", release=22),
    feature("scale", scale=0.1),
    feature("scale of zero", scale=0.0),
    feature("window", local_window_size=8),
    feature("window of one", local_window_size=1),
    feature("long window", local_window_size=4096),
    feature("softcap", softcap=1.5),
    feature("smooth", smooth_softmax=1),
    feature("sinks", "sinks", release=23),
    feature("sinks outrank smooth", "sinks", smooth_softmax=1, release=23),
    feature("bias", "bias", release=22),
    feature("broadcast bias", "broadcast bias", release=22),
    feature("bidirectional", "bias", causal=0, release=32),
    feature(
        "together",
        *["rotary", "sinks", "bias"],
        packed=True,
        local_window_size=8,
        softcap=2.0,
        release=23,
    ),
]


@DTYPES
@pytest.mark.parametrize(("options", "attributes"), FEATURES)
def test_each_feature_in_each_kind_of_step(options, attributes, dtype):
    for queries, totals, capacity in STEPS.values():
        feeds = make_feeds(queries, totals, capacity, dtype=dtype, **options)
        check(feeds, **attributes)
        if capacity and capacity >= max(totals):
            check(feeds, in_place=True, **attributes)


@DTYPES
def test_a_long_prompt_gives_the_same_bits_on_any_threads(dtype):
    feeds = make_feeds(300, [650], 350, dtype=dtype, packed=True, extras=["rotary"])
    results = check(feeds)
    for threads in 1, 5:
        others = load(make_gqa(feeds), threads=threads).run(None, feeds)
        for ours, theirs in zip(results, others, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_rows_beyond_a_sequence_are_neither_read_nor_written():
    feeds = make_feeds(1, [5, 20], 64)
    expected, _ = group_query_attention(feeds, **with_heads(feeds))
    for past in feeds["past_key"], feeds["past_value"]:
        past[0, :, 4:] = past[1, :, 19:] = np.nan
    out, *presents = run_in_place(load(make_gqa(feeds)), feeds)
    assert_near(out, expected)
    for present in presents:
        assert np.isnan(present[0, :, 5:]).all() and np.isnan(present[1, :, 20:]).all()


def test_later_prompts_may_come_in_a_batch_which_stock_refuses():
    check(make_feeds(6, [30, 11], 32, extras=["rotary"]), with_stock=False)


def test_seqlens_k_may_be_a_column():
    feeds = make_feeds(1, [7, 4], 8)
    check(feeds | {"seqlens_k": feeds["seqlens_k"][:, None]})


@pytest.mark.parametrize(("queries", "totals"), [(0, [3]), (1, [])])
def test_an_empty_step_keeps_the_past(queries, totals):
    feeds = make_feeds(1, [3], 4, extras=["rotary"])
    for name in "query", "key", "value":
        feeds[name] = feeds[name][: len(totals), :queries]
    for name in "past_key", "past_value", "seqlens_k":
        feeds[name] = feeds[name][: len(totals)]
    out, keys, _ = load(make_gqa(feeds)).run(None, feeds)
    assert out.shape == feeds["query"].shape
    np.testing.assert_array_equal(keys[:, :, :3], feeds["past_key"][:, :, :3])


@since(32)
@pytest.mark.parametrize("step", [(5, [5], None), (5, [12], 7), (1, [9, 3], 16)])
def test_the_presents_may_be_left_out(step):
    feeds = make_feeds(*step, extras=["rotary"])
    (out,) = load(make_gqa(feeds, outputs=["output"])).run(None, feeds)
    assert_near(out, group_query_attention(feeds, **with_heads(feeds))[0])


@since(32)
@pytest.mark.parametrize("step", [(6, [6, 4], 8), (3, [20], 20), (1, [9, 3], 16)])
def test_a_layer_may_read_the_cache_of_another(step):
    feeds = make_feeds(*step, extras=["rotary"])
    feeds |= {name: feeds[name][:, :0] for name in ("key", "value")}
    out, *_ = check(feeds, local_window_size=5)
    session = load(make_gqa(feeds, outputs=["output"], local_window_size=5))
    np.testing.assert_array_equal(session.run(None, feeds)[0], out)


@since(32)
@DTYPES
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("extras", [["rotary"], ["rotary", "ids", "bias"]])
def test_query_seqlens_pads_the_chunks_of_a_batch(extras, in_place, dtype):
    feeds = make_feeds(8, [8, 30, 12, 5], 48, dtype=dtype, extras=extras)
    feeds["query_seqlens"] = lengths(8, 3, 0, 5)
    check(feeds, in_place=in_place, local_window_size=10)


@since(32)
@DTYPES
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("capacity", [8, 9, 13])
def test_a_sliding_window_cache_evicts_as_stock_does(capacity, in_place, dtype):
    total, caches = 0, {}
    for queries in [20, *[1] * 7, 2, 3, 5, 30, 1]:
        total += queries
        feeds = make_feeds(
            queries, [total], capacity, dtype=dtype, extras=["rotary", "bias"], seed=total
        )
        _, keys, values = check(
            feeds | caches, in_place=in_place, local_window_size=8, sliding_window_cache=1
        )
        caches = {"past_key": keys, "past_value": values}


@since(32)
@pytest.mark.parametrize("in_place", [False, True])
def test_each_sequence_of_a_sliding_window_cache_has_its_own_layout(in_place):
    attributes = {"in_place": in_place, "local_window_size": 8, "sliding_window_cache": 1}
    check(make_feeds(1, [3, 12, 13, 18, 41], 12, extras=["rotary", "bias"]), **attributes)
    feeds = make_feeds(6, [6, 14, 40, 23], 12, extras=["rotary", "bias"])
    check(feeds | {"query_seqlens": lengths(2, 6, 0, 1)}, **attributes)


def test_rotation_rounds_every_float16_as_numpy_does():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    keys = np.zeros((len(every) // DIM, KV_HEADS, 2, DIM // 2), np.float16)
    keys[:, :, 0] = every.reshape(-1, KV_HEADS, DIM // 2)
    feeds = make_feeds(1, [1] * len(keys), dtype=np.float16, extras=["rotary"])
    feeds["key"] = keys.reshape(len(keys), 1, -1)
    session = load(make_gqa(feeds))
    # A product of two float16 numbers is exact in float32, so it is rounded only once.
    for cos, sin in np.array([[1, 0.5], [1.5, 0.333], [1.001, 1e-4]], np.float16):
        feeds["cos_cache"][:], feeds["sin_cache"][:] = cos, sin
        rotated = session.run(None, feeds)[1].reshape(keys.shape)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(rotated[:, :, 0], keys[:, :, 0] * cos)
            np.testing.assert_array_equal(rotated[:, :, 1], keys[:, :, 0] * sin)


def test_several_threads_may_run_one_session():
    steps = [make_feeds(20, [200 + i], 256, extras=["rotary"], seed=i) for i in range(24)]
    session = load(make_gqa(steps[0]))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), steps))
    for feeds, (out, *_) in zip(steps, results, strict=True):
        assert_near(out, group_query_attention(feeds, **with_heads(feeds))[0])


@since(32)
def test_random_lengths_either_match_the_model_or_raise_an_error():
    random = np.random.default_rng(0)
    sessions = {}
    served = 0
    for _ in range(1500):
        batch, queries, capacity = random.integers([1, 1, 0], [3, 6, 12])
        feeds = make_feeds(queries, [12] * batch, capacity, extras=["rotary", "bias"])
        feeds["seqlens_k"] = lengths(*random.integers(-1, 13, batch))
        feeds["total_sequence_length"] = lengths(random.integers(0, 13))
        has_counts, evicts, adds_nothing = random.random(3) < [0.4, 0.4, 0.1]
        if has_counts:
            feeds["query_seqlens"] = lengths(*random.integers(0, queries + 2, batch))
        if adds_nothing:
            feeds |= {name: feeds[name][:, :0] for name in ("key", "value")}
        attributes = {"local_window_size": 3, "sliding_window_cache": int(evicts)}
        if (has_counts, evicts) not in sessions:
            sessions[has_counts, evicts] = load(make_gqa(feeds, **attributes))
        try:
            out, *_ = sessions[has_counts, evicts].run(None, feeds)
        except Exception as error:
            assert "kvx: GroupQueryAttention: " in str(error)
            continue
        expected, _ = group_query_attention(feeds, **with_heads(feeds, **attributes))
        assert_near(out, expected)
        served += 1
    assert served > 300
