"""ALiBi, with each way in which a token's place in the kernels differs from its position."""

import kvx
import numpy as np
import pytest
from support import model
from support.attention import alibi_slopes
from support.caches import filled
from support.model import check_attend, normal

pytestmark = pytest.mark.conformance
both_kernels = pytest.mark.parametrize("queries", [1, 20])


@pytest.mark.cpu_only("it runs no kernel")
@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_the_models_slopes_are_blooms(heads):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(alibi_slopes(heads, 8), theirs, rtol=1e-6)


@both_kernels
@pytest.mark.parametrize("format", ["float16", "int4"])
@pytest.mark.parametrize("heads", [4, 6])
def test_alibi(queries, format, heads):
    cache, seq = filled(300, format=format)
    q = normal(1, queries, heads, 32)
    check_attend(cache, seq, 0, q, alibi=8)
    check_attend(cache, seq, 0, q, alibi=16, causal=False, softcap=2.0, mask=normal(2, queries, 70))


def test_a_draft_tree_counts_by_its_positions():
    mask, depths = model.tree([-1, 0, 0, 2])
    check_attend(*filled(50), 0, normal(1, 4, 4, 32), alibi=4, mask=mask, positions=46 + depths)


def test_sinks_keep_their_distance_when_a_window_frees_tokens():
    options = {"window": 20, "sink_tokens": 3}
    seq = kvx.Cache(1, 2, 32, format="float32", max_rollback=0, **options).sequence()
    k, v, q = normal(0, 120, 2, 32), normal(1, 120, 2, 32), normal(2, 120, 4, 32)
    for end in range(10, 121, 10):
        new = slice(end - 10, end)
        out = seq.attend(0, q[new], k=k[new], v=v[new], alibi=16)
    expected, _ = model.attention(q[new], k, v, alibi=16, **options)
    model.assert_close([out], [expected], model.tolerance("float32"))


def test_forks_of_one_prompt_in_a_batch():
    cache, seq = filled(600, format="float32")
    forks = [seq, seq.fork()]
    forks[1].append(0, normal(3, 40, 2, 32), normal(4, 40, 2, 32))
    q = normal(1, 2, 1, 4, 32)
    out = cache.batch(forks).attend(0, q, alibi=16)
    for row, fork in enumerate(forks):
        expected, _ = model.attention_over_stored(cache, fork, 0, q[row], alibi=16)
        model.assert_close([out[row]], [expected], model.tolerance("float32"))
