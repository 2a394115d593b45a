"""publish and match within one cache."""

import kvx
import numpy as np
import pytest
import torch
from support.caches import compute, filled, step
from support.model import FORMATS, contents, normal

pytestmark = pytest.mark.conformance
BLOCK_BYTES = 16 * 2 * 32 * 2 * 2
TOKENS = list(range(1000, 1100))


@pytest.mark.parametrize("format", FORMATS)
def test_a_match_shares_the_blocks_and_goes_on(format):
    cache = kvx.Cache(2, 2, 32, format=format, block_size=16)
    seq = compute(cache, TOKENS)
    seq.publish(TOKENS)
    used, prompt = cache.stats().used_bytes, [*TOKENS[:70], 1, 2, 3]
    matched = cache.match(prompt)
    assert len(matched) == matched.position == 64 and cache.stats().used_bytes == used
    assert np.asarray(matched.block_table(0)).tolist() == [0, 1, 2, 3]
    seq.free()
    assert contents(compute(cache, prompt, matched), 2) == contents(compute(cache, prompt), 2)
    stats = cache.stats()
    assert (stats.prefix_blocks, stats.prefix_hits, stats.prefix_hit_tokens) == (6, 1, 64)


@pytest.mark.parametrize(
    ("prompt", "length"),
    [
        ([], 0),
        (TOKENS[:16], 0),
        (TOKENS[:17], 16),
        (TOKENS[:96], 80),
        (TOKENS * 2, 96),
        (TOKENS[16:], 0),
        ([7, *TOKENS[1:]], 0),
        ([*TOKENS[:16], *TOKENS[32:]], 16),
        ([*TOKENS[:31], TOKENS[31] + 2**32, *TOKENS[32:]], 16),
        (np.array(TOKENS, np.int32), 96),
        (np.repeat(TOKENS, 2)[::2], 96),
        (torch.tensor([TOKENS]), 96),
        (range(1000, 1050), 48),
    ],
)
def test_only_the_same_start_matches(prompt, length):
    cache, seq = filled(100)
    seq.publish(TOKENS)
    assert len(cache.match(prompt)) == length


def test_salts_keep_prefixes_apart():
    cache, seq = filled(100)
    seq.publish(TOKENS, salt="tenant é")
    salts = None, "", "tenant", "tenant é", "tenant é".encode()
    assert [len(cache.match(TOKENS, salt=salt)) for salt in salts] == [0, 0, 0, 96, 96]


@pytest.mark.parametrize("edit", ["truncate", "accept", "keep", "write"])
def test_no_edit_reaches_a_published_block(edit):
    cache, seq = filled(48)
    seq.publish(TOKENS[:48])
    before = contents(seq, 1)
    for own in seq, cache.match(TOKENS):
        if edit == "write":
            own.write(0, 3, *normal(1, 2, 20, 2, 32))
        else:
            getattr(own, edit)(*{"truncate": [20], "accept": [40, [5, 9]], "keep": [[9]]}[edit])
        step(cache, own, 30, seed=2)
    assert contents(cache.match(TOKENS), 1) == before


def test_what_cannot_be_published():
    cache, seq = filled(40, layers=2)
    with pytest.raises(ValueError, match="tokens has 100 ids but the sequence holds 40"):
        seq.publish(TOKENS)
    for tokens in "text", [0.5], [[1], [2]], [[1], []], None, [True]:
        with pytest.raises(TypeError, match="integer ids of one sequence"):
            seq.publish(tokens)
    with pytest.raises(TypeError, match="salt is 3"):
        cache.match(TOKENS, salt=3)
    kept, written = seq.fork(), seq.fork()
    kept.keep(range(39))
    written.write(1, 35, *normal(1, 2, 1, 2, 32))
    moved = written.fork()
    moved.accept(30, [25])
    moved.truncate(11)
    for edited in kept, written, written.fork(), moved:
        with pytest.raises(ValueError, match="keep or write has changed"):
            edited.publish(TOKENS[:5])
    seq.append(0, *normal(1, 2, 1, 2, 32))
    with pytest.raises(ValueError, match="mid-step"):
        seq.publish(TOKENS[:32])
    assert cache.stats().prefix_blocks == 0
    written.truncate(35)
    written.publish(TOKENS[:35])
    assert len(cache.match(TOKENS)) == 32


@pytest.mark.parametrize("spills", [False, True])
def test_the_least_recently_used_prefix_goes_first_and_from_its_end(spills, tmp_path):
    cache = kvx.Cache(
        1, 2, 32, memory_limit=12 * BLOCK_BYTES, spill_dir=tmp_path if spills else None
    )
    prompts = [[name] * 65 for name in range(3)]
    for prompt in prompts:
        compute(cache, prompt[:64]).publish(prompt[:64])
    cache.match(prompts[0])
    in_use = cache.match(prompts[2])
    seq = compute(cache, TOKENS[:48])
    assert [len(cache.match(prompt)) for prompt in prompts] == [64, 16, 64]
    step(cache, seq, 80, seed=1)
    assert cache.stats().spilled_bytes == 0 and cache.stats().prefix_blocks == 4
    if spills:
        step(cache, seq, 1, seed=1)
    else:
        with pytest.raises(kvx.CacheFullError):
            step(cache, seq, 1, seed=1)
    assert len(cache.match(prompts[2])) == len(in_use) == 64


def test_a_hopeless_request_evicts_nothing_and_clear_evicts_all():
    cache = kvx.Cache(1, 2, 32, memory_limit=12 * BLOCK_BYTES)
    compute(cache, TOKENS).publish(TOKENS)
    with pytest.raises(kvx.CacheFullError):
        cache.reserve(10_000)
    assert len(cache.match(TOKENS)) == 96
    cache.clear()
    assert len(cache.match(TOKENS)) == cache.stats().prefix_blocks == 0


def test_unused_prefixes_do_not_fill_the_disk(tmp_path):
    cache = kvx.Cache(1, 2, 32, memory_limit=0, spill_dir=tmp_path)
    for name in range(30):
        compute(cache, [name] * 64).publish([name] * 64)
    assert cache.stats().reserved_bytes <= 20 * BLOCK_BYTES


@pytest.mark.parametrize("block_size", [1, 4, 16])
@pytest.mark.parametrize("sinks", [0, 3])
def test_a_window_matches_only_where_its_tokens_are_held(block_size, sinks):
    options = {"window": [20, None], "sink_tokens": sinks, "max_rollback": 4}
    cache = kvx.Cache(2, 2, 32, block_size=block_size, **options)
    compute(cache, TOKENS, chunk=1).publish(TOKENS)
    assert len(cache.match(TOKENS[:60])) <= 16
    compute(cache, TOKENS[:40], chunk=40).publish(TOKENS[:40])
    q = normal(0, 1, 4, 32)
    for shared, length in (100, 100), (70, 40), (33, 33):
        prompt = [*TOKENS[:shared], *range(7)]
        matched = cache.match(prompt)
        assert len(matched) == length // block_size * block_size
        expected, matched = compute(cache, prompt), compute(cache, prompt, matched)
        for layer in range(2):
            np.testing.assert_allclose(
                matched.attend(layer, q), expected.attend(layer, q), atol=2e-6
            )


def test_a_window_moves_on_at_the_limit_although_its_blocks_are_published():
    cache, seq = filled(96, window=16, max_rollback=0, memory_limit=6 * BLOCK_BYTES)
    seq.publish(TOKENS[:96])
    step(cache, seq, 1, seed=1)
    assert len(cache.match(TOKENS)) == 96
