"""paged_attention and merge_attention on a caller's memory."""

import numpy as np
import pytest
import torch
from kvx import ops
from support import model
from support.caches import filled
from support.model import NUMPY_TYPES, normal

pytestmark = pytest.mark.conformance
LENGTHS = [600, 0, 21, 35]


def paged(format, scaling=None, head_major=False):
    """Pools in which every unused slot is NaN or garbage, their table, scales and true values."""
    table = np.random.default_rng(0).permutation(4 * 120).reshape(4, 120)
    pools, scales, values = [], {}, []
    for seed, (side, dim) in enumerate([("key", 40), ("value", 72)]):
        x = normal(seed, 480, 5, 2, dim)
        codes = (
            np.rint(x * 30).clip(-127, 127).astype("i1")
            if format == "int8"
            else x.astype(NUMPY_TYPES[format])
        )
        scale = {
            None: None,
            "number": 0.03,
            "head": np.array([0.02, 0.04]),
            "token": np.abs(normal(seed, 480, 5, 2)) / 30,
        }[scaling]
        values.append(codes.astype("d") * np.asarray(1 if scale is None else scale, "f")[..., None])
        for row, length in enumerate(LENGTHS):
            unused = np.arange(length, 600)
            codes.view("u1")[table[row, unused // 5], unused % 5] = 0xFF
        pools.append(codes.swapaxes(1, 2).copy().swapaxes(1, 2) if head_major else codes)
        scales[f"{side}_scale"] = scale
    dense = [
        [x[table[row]].reshape(600, 2, -1)[:n] for x in values] for row, n in enumerate(LENGTHS)
    ]
    table[1], table[2, 5:], table[3, 7:] = -1, 0, 2**40
    return pools, table, scales, dense


@pytest.mark.parametrize(
    ("format", "scaling"),
    [
        *((format, None) for format in NUMPY_TYPES),
        *(
            (format, scaling)
            for format in ("int8", "fp8")
            for scaling in ("number", "head", "token")
        ),
    ],
)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("head_major", [False, True])
def test_paged_attention(isa, format, scaling, queries, head_major):
    pools, table, scales, dense = paged(format, scaling, head_major)
    q = normal(5, 4, queries, 6, 40)
    out, lse = ops.paged_attention(q, *pools, table, LENGTHS, return_lse=True, **scales)
    for row in range(4):
        expected = model.attention(q[row], *dense[row])
        model.assert_close((out[row], lse[row]), expected, model.tolerance(format))


def test_options_and_a_window_whose_old_blocks_are_gone():
    pools, table, _, dense = paged("float16")
    table[0, 1:110] = -1
    options = {
        "window": 40,
        "sink_tokens": 3,
        "softcap": 4.0,
        "sink_logits": normal(0, 2),
        "scale": 0.2,
    }
    q, mask = normal(5, 4, 3, 2, 40), normal(6, 4, 1, 3, 600) > -1
    out = ops.paged_attention(torch.from_numpy(q), *pools, table, LENGTHS, mask=mask, **options)
    for row in range(4):
        expected, _ = model.attention(q[row], *dense[row], mask=mask[row], **options)
        model.assert_close([out[row].numpy()], [expected], 2e-5)


def test_a_draft_tree_on_a_window_whose_old_blocks_are_gone():
    pools, table, _, dense = paged("float32")
    table[0, :110] = -1
    (mask, depths), q = model.tree([-1, 0, 0]), normal(5, 1, 3, 2, 40)
    options = {"window": 40, "positions": 597 + depths}
    out = ops.paged_attention(q, *pools, table[:1], [600], mask=mask[None, None], **options)
    model.assert_close(out, model.attention(q[0], *dense[0], mask=mask, **options)[:1], 2e-5)


def test_a_host_can_attend_to_a_caches_own_planes():
    cache, seq = filled(70, format="int8")
    buffers, q = cache.buffers(0), normal(1, 2, 4, 32)
    names = "keys", "values", "key_scales", "value_scales"
    k, v, key_scale, value_scale = (
        np.asarray(buffers[x]).reshape(-1, 16, *buffers[x].shape[1:]) for x in names
    )
    table, scales = (
        np.asarray(seq.block_table(0))[None],
        {"key_scale": key_scale, "value_scale": value_scale},
    )
    out = ops.rotate(ops.paged_attention(ops.rotate(q)[None], k, v, table, [70], **scales))
    model.assert_close([out[0]], [seq.attend(0, q)], model.tolerance("int8"))


POOL = np.zeros((3, 4, 2, 8), "f")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_table": [[0, 3]]}, IndexError, r"block_table\[0, 1\] is 3 but the pools have 3"),
        ({"block_table": [[0, -1]]}, IndexError, r"block_table\[0, 1\] is -1"),
        ({"lengths": [9]}, IndexError, r"lengths\[0\] is 9"),
        ({"lengths": [5, 5]}, ValueError, "lengths has 2 entries"),
        ({"q": POOL[0]}, ValueError, r"q has shape \(4, 2, 8\) but must be \(batch"),
        ({"q": POOL[:1, :, :1]}, ValueError, "k_pool takes .* a multiple of 2"),
        ({"v_pool": POOL[:2]}, ValueError, r"v_pool has shape \(2, 4, 2, 8\)"),
        ({"v_pool": POOL[..., ::2]}, ValueError, "last axis of v_pool has stride 2"),
        ({"k_pool": POOL.astype("u1")}, TypeError, "k_pool is uint8"),
        ({"k_pool": POOL.astype("i1")}, ValueError, "int8, which needs key_scale"),
        ({"value_scale": 2.0}, ValueError, "float32, which takes no value_scale"),
        ({"k_pool": POOL.astype("i1"), "key_scale": [1, 2, 3]}, ValueError, "key_scale has shape"),
        ({"sink_tokens": 2}, ValueError, "needs a window"),
    ],
)
def test_bad_paged_attention(changes, error, message):
    given = {"q": POOL[:1], "k_pool": POOL, "v_pool": POOL, "block_table": [[0, 1]], "lengths": [5]}
    with pytest.raises(error, match=message):
        ops.paged_attention(**{**given, **changes})


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("queries", [1, 400])
def test_merging_parts_gives_the_whole(isa, stacked, queries):
    q, k, v = normal(0, queries, 4, 32) * 30, normal(1, 90, 2, 32), normal(2, 90, 2, 100)
    cuts = slice(0, 40), slice(0, 0), slice(40, 90)
    outs, lses = zip(
        *(model.attention(q, k[cut], v[cut], causal=False) for cut in cuts), strict=True
    )
    outs = [out.astype("f") for out in outs]
    outs[1][:] = np.nan  # an empty part may hold anything
    results = ops.merge_attention(*((np.stack(outs), np.stack(lses)) if stacked else (outs, lses)))
    model.assert_close(results, model.attention(q, k, v, causal=False), 2e-5)
    nothing, lse = ops.merge_attention(outs[1:2], lses[1:2])
    assert (nothing == 0).all() and (lse == -np.inf).all()


def test_bad_merges():
    out, lse = normal(0, 3, 2, 8), normal(1, 3, 2)
    for outs, lses, message in (
        ([], [], "0 outs and 0 lses"),
        ([out, out], [lse], "2 outs and 1 lses"),
        ([out, out[:2]], [lse, lse], r"outs\[1\] has shape"),
        ([out], [lse.T], r"lses\[0\] has shape \(2, 3\) but must have shape \(3, 2\)"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.merge_attention(outs, lses)
