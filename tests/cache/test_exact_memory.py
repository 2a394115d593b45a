"""The memory of exact copies: below float16, and within memory_limit."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import kvx
import numpy as np
import pytest
from support import model
from support.caches import step
from support.model import normal

DROPPED = "kvx dropped copies of exact tokens to stay within memory_limit"
MIB = 2**20


def held_bytes(cache):
    return cache.stats().used_bytes + cache.stats().exact_bytes


def copied_tokens(seq, layer):
    differ = np.asarray(seq.read(layer, exact=True)[1]) != np.asarray(seq.read(layer)[1])
    return np.flatnonzero(differ.any((1, 2))).tolist()


def forward(batch, layers, tokens, style):
    for layer in range(layers):
        q, k, v = normal(layer, 3, len(batch), tokens, 2, 32)
        if style == "attend":
            batch.attend(layer, q, k=k, v=v)
            continue
        batch.append(layer, k, v)
        if style == "append, attend":
            batch.attend(layer, q)


@pytest.mark.parametrize(
    "chunks", [[128], [129, 1], [256], [600, 300], [64] * 3, [127, 1, 200]], ids=str
)
@pytest.mark.parametrize(
    "layers, style",
    [(1, "attend"), (2, "append, attend"), (2, "append"), (7, "append"), (7, "attend")],
)
@pytest.mark.parametrize("window", [None, 16])
def test_int4_is_below_float16_after_each_pass(layers, style, chunks, window):
    caches = [kvx.Cache(layers, 2, 32, format=name, window=window) for name in ("int4", "float16")]
    batches = [cache.batch(cache.sequence() for _ in range(3)) for cache in caches]
    for tokens in chunks:
        for batch in batches:
            forward(batch, layers, tokens, style)
        assert len(batches[0][0]) < 128 or held_bytes(caches[0]) < held_bytes(caches[1])


def test_int4_is_below_float16_where_sequences_share_a_prefix():
    def held(format):
        cache = kvx.Cache(4, 2, 32, format=format)
        step(cache, prefix := cache.sequence(), 1024, seed=0)
        batch = cache.batch(prefix.fork() for _ in range(32))
        forward(batch, 4, 200, "attend")
        return held_bytes(cache)

    assert held("int4") < held("float16")


def test_the_last_layers_keep_a_prompts_copy_for_those_that_share_their_keys():
    cache = kvx.Cache(12, 2, 32, format="int4")
    forward(batch := cache.batch([cache.sequence()]), 12, 200, "attend")
    assert copied_tokens(batch[0], 0) == [*range(4), *range(168, 200)]
    assert copied_tokens(batch[0], 10) == copied_tokens(batch[0], 11) == list(range(200))


def test_taking_back_many_drafts_loses_no_copy():
    cache = kvx.Cache(4, 2, 32, format="int4")
    batch = cache.batch([cache.sequence()])
    for tokens in 300, 60:
        forward(batch, 4, tokens, "attend")
    batch[0].accept(60, [0, 7])
    for layer in range(4):
        assert copied_tokens(batch[0], layer) == [*range(4), *range(268, 302)]


@pytest.mark.parametrize("tokens", [200, 300])
def test_attending_after_all_layers_have_appended_warns_once(tokens):
    cache = kvx.Cache(2, 2, 32, format="int4")
    step(cache, seq := cache.sequence(), tokens, seed=0)
    q = normal(0, tokens, 2, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seq.attend(0, q[-1:])
        seq.attend(1, q)
    with pytest.warns(RuntimeWarning, match="attend to each layer before you append") as caught:
        seq.attend(0, q)
        seq.attend(0, q)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("style", ["attend", "append, attend"])
def test_layers_in_turn_do_not_warn_even_if_a_later_one_shares_their_keys(style):
    cache = kvx.Cache(3, 2, 32, format="int4")
    step(cache, seq := cache.sequence(), 300, seed=0)
    for tokens in 300, 200:
        forward(cache.batch([seq]), 3, tokens, style)
        seq.attend(0, normal(0, tokens, 2, 32))


def crowd(count, **options):
    """Returns short sequences whose copies take 288 KiB each, and whose blocks take 120 KiB."""
    cache = kvx.Cache(2, 8, 128, format="int4", **options)
    sequences = [cache.sequence() for _ in range(count)]
    for seq in sequences:
        step(cache, seq, 47, seed=0)
        step(cache, seq, 1, seed=1)
    return cache, sequences


def test_blocks_may_still_fill_the_limit_and_copies_go_with_one_warning():
    limit = 48 * 120 * 1024
    with pytest.warns(RuntimeWarning, match=DROPPED) as caught:
        cache, sequences = crowd(48, memory_limit=limit)
    assert [warning.filename for warning in caught] == [step.__code__.co_filename]
    assert cache.stats().used_bytes == limit and cache.stats().exact_bytes < 6 * MIB
    # All lose alike, and keep their first tokens.
    kept = copied_tokens(sequences[0], 0)
    assert kept[:4] == [0, 1, 2, 3] and 4 < len(kept) < 36 and kept[-1] == 47
    assert copied_tokens(sequences[20], 1) == kept
    model.check_attend(cache, sequences[0], 0, normal(0, 2, 8, 128))

    del sequences[1:]
    for seed in range(33):
        step(cache, sequences[0], 1, seed=seed)
    assert copied_tokens(sequences[0], 0) == [*range(4), *range(48, 81)]


@pytest.mark.filterwarnings(f"ignore:{DROPPED}")
def test_thousands_of_short_sequences_may_fill_the_limit_with_blocks():
    limit = 3000 * 8 * 48 * 160
    cache = kvx.Cache(8, 2, 64, format="int4", memory_limit=limit)
    batches = [cache.batch(cache.sequence() for _ in range(100)) for _ in range(30)]
    rows = normal(0, 100, 48, 2, 64)
    for batch in batches:
        for layer in range(8):
            batch.append(layer, rows, rows)
    assert cache.stats().used_bytes == limit


def test_queued_calls_keep_to_the_limit_and_warn_too():
    cache, queue = kvx.Cache(1, 8, 128, format="int4", memory_limit=4 * MIB), kvx.Queue()
    seq, rows = cache.sequence(), normal(0, 3000, 8, 128)
    with pytest.warns(RuntimeWarning, match=DROPPED):
        seq.append(0, rows, rows, queue=queue)
        queue.sync()
    assert copied_tokens(seq, 0) == [*range(4), *range(2968, 3000)]


def test_a_warning_does_not_go_to_another_threads_call():
    cache, queue = kvx.Cache(1, 8, 128, format="int4", memory_limit=4 * MIB), kvx.Queue()
    seq, rows = cache.sequence(), normal(0, 3000, 8, 128)
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor() as pool:
        warnings.simplefilter("always")
        seq.append(0, rows, rows, queue=queue)
        assert pool.submit(len, seq).result() == 3000
    assert not caught
    with pytest.warns(RuntimeWarning, match=DROPPED):
        queue.sync()


@pytest.mark.parametrize("limit", [4 * MIB, 12 * MIB])
def test_with_a_spill_dir_no_copy_is_lost(limit, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cache, sequences = crowd(48, memory_limit=limit, spill_dir=tmp_path)
    unlimited, (twin,) = crowd(1)
    assert cache.stats().exact_bytes == 48 * unlimited.stats().exact_bytes
    q = normal(0, 2, 8, 128)
    for seq in sequences[0], sequences[-1]:
        np.testing.assert_array_equal(seq.attend(1, q), twin.attend(1, q))


def test_unused_prefixes_go_before_any_copy():
    cache = kvx.Cache(2, 8, 128, format="int4", memory_limit=12 * MIB)
    for prompt in range(24):
        with cache.sequence() as seq:
            step(cache, seq, 192, seed=0)
            seq.publish([prompt] * 192)
    published = cache.stats().prefix_blocks
    sequences = [cache.sequence() for _ in range(24)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for seq in sequences:
            step(cache, seq, 32, seed=1)
    assert all(copied_tokens(seq, 0) == list(range(32)) for seq in sequences)
    assert cache.stats().prefix_blocks < published
    assert held_bytes(cache) < 18 * MIB
