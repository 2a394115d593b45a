"""Shifted sinks. kvx turns the queries back, while the model here turns the sinks' keys forward."""

import kvx
import numpy as np
import pytest
from support import model
from support.attention import exact_for
from support.caches import filled, step
from support.model import normal

pytestmark = pytest.mark.conformance
FREQUENCIES = 100.0 ** -(np.arange(16) / 16)
HALF = kvx.Rope(FREQUENCIES)
PARTIAL = kvx.Rope(FREQUENCIES[:5])
INTERLEAVED = kvx.Rope(FREQUENCIES[:11], interleaved=True)


def turned(keys, rope, distance):
    count = len(rope.frequencies)
    first = np.arange(count) * (2 if rope.interleaved else 1)
    second = first + (1 if rope.interleaved else count)
    result = np.array(keys, np.float64)
    pairs = result[..., first] + 1j * result[..., second]
    pairs *= np.exp(1j * distance * np.array(rope.frequencies))
    result[..., first], result[..., second] = pairs.real, pairs.imag
    return result


def shifted_attention(q, k, v, rope, window, sinks, exact=None, jump=0, mask=None, **options):
    """Attends for one query at a time. All positions after the sinks' are `jump` further on."""
    rows = []
    for query, index in enumerate(range(len(k) - len(q), len(k))):
        distance = max(index + 1 - window - sinks, 0) + jump if index >= sinks else 0

        def moved(keys, index=index, distance=distance):
            keys = np.asarray(keys, np.float64)
            return np.concatenate([turned(keys[:sinks], rope, distance), keys[sinks:]])[: index + 1]

        own = dict(options, window=window, sink_tokens=sinks)
        if exact:
            is_exact = exact[2][query : query + 1, : index + 1]
            own["exact"] = moved(exact[0]), np.asarray(exact[1])[: index + 1], is_exact
        if mask is not None:
            own["mask"] = mask[..., query : query + 1, : index + 1]
        rows.append(model.attention(q[query : query + 1], moved(k), v[: index + 1], **own))
    return [np.concatenate(side) for side in zip(*rows, strict=True)]


@pytest.mark.parametrize("format", model.FORMATS)
@pytest.mark.parametrize(("window", "sinks", "rope"), [(20, 3, HALF), (40, 45, INTERLEAVED)])
def test_every_format_in_steps_of_any_size(format, window, sinks, rope):
    options = {"window": window, "sink_tokens": sinks, "max_rollback": 999, "precision": "exact"}
    cache = kvx.Cache(1, 2, 32, format=format, shift=rope, **options)
    seq, given = cache.sequence(), []
    for count in 90, 1, 3, 1, 1, 34:
        q, (k, v) = normal(len(seq), count, 4, 32), normal([len(seq), 1], 2, count, 2, 32)
        results = seq.attend(0, q, k=k, v=v, return_lse=True)
        given.append([k, v])
        exact = None
        if format in ("int4", "kv4"):
            exact = (
                *np.concatenate(given, axis=1).astype("float16"),
                exact_for(count, len(seq), 4, 32),
            )
        expected = shifted_attention(q, *model.stored(cache, seq, 0), rope, window, sinks, exact)
        model.assert_close(results, expected, model.tolerance(format))


@pytest.mark.parametrize("format", ["float32", "float16"])
@pytest.mark.parametrize(("dim", "sinks"), [(32, 2), (64, 300), (128, 16)])
def test_after_the_window_has_freed_tokens_with_every_option(format, dim, sinks):
    length = sinks + 150
    k, v = normal(1, 2, length, 2, dim).astype(format)
    options = {"format": format, "window": 24, "sink_tokens": sinks, "max_rollback": 0}
    seq = kvx.Cache(1, 2, dim, shift=PARTIAL, **options).sequence()
    seq.append(0, k[:-61], v[:-61])
    for count in 1, 40, 1, 18, 1:
        end = len(seq) + count
        q, mask = normal(end, count, 4, dim), normal(2, 4, count, end) > -1
        given = {"mask": mask, "softcap": 3.0, "sink_logits": normal(3, 4)} if end % 2 else {}
        out = seq.attend(0, q, k=k[end - count : end], v=v[end - count : end], **given)
        expected, _ = shifted_attention(q, k[:end], v[:end], PARTIAL, 24, sinks, **given)
        model.assert_close([out], [expected], model.tolerance(format))
    assert (np.asarray(seq.block_table(0)) < 0).any()


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_batch_shifts_each_sequence_by_its_own_length(device, is_packed):
    cache, first = filled(
        70, format="float32", window=16, sink_tokens=4, shift=HALF, max_rollback=99
    )
    sequences = [first, cache.sequence(), first.fork()]
    step(cache, sequences[1], 9, seed=1)
    step(cache, sequences[2], 11, seed=2)
    queries = [
        normal(i, count, 4, 32) for i, count in enumerate([3, 1, 2] if is_packed else [2] * 3)
    ]
    q = kvx.from_dlpack(np.concatenate(queries) if is_packed else np.stack(queries)).to(device)
    out = cache.batch(sequences).attend(0, q, counts=[3, 1, 2] if is_packed else None)
    expected = [
        shifted_attention(own, *model.stored(cache, seq, 0), HALF, 16, 4)[0]
        for own, seq in zip(queries, sequences, strict=True)
    ]
    model.assert_close([np.asarray(out).reshape(6, 4, 32)], [np.concatenate(expected)], 2e-5)


def test_a_draft_is_shifted_by_its_position():
    cache, seq = filled(53, format="float32", window=16, sink_tokens=4, shift=HALF, max_rollback=99)
    q, (k, v) = normal(1, 3, 4, 32), model.stored(cache, seq, 0)
    siblings = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    out = seq.attend(0, q, mask=siblings, positions=np.array([50, 51, 51]))
    path = [*range(51), 52]
    expected, _ = shifted_attention(q[2:], k[path], v[path], HALF, 16, 4)
    model.assert_close([out[2:]], [expected], 2e-5)


@pytest.mark.parametrize("jump", [1, 3_000_017, 2**31])
def test_positions_far_past_a_million(jump):
    cache, seq = filled(4, format="float32", window=16, sink_tokens=4, shift=HALF)
    seq._native.place_next_tokens([4 + jump])
    q, (k, v) = normal(1, 26, 4, 32), normal(2, 2, 26, 2, 32)
    out = seq.attend(0, q, k=k, v=v)
    expected, _ = shifted_attention(q, *model.stored(cache, seq, 0), HALF, 16, 4, jump=jump)
    model.assert_close([out], [expected], 2e-5)
    assert seq.position == 30 + jump
    with pytest.raises(ValueError, match=f"position 30 where at least {30 + jump} is due"):
        seq._native.place_next_tokens([30])


def test_after_keep_the_sinks_still_stand_just_before_the_window():
    cache, seq = filled(60, format="float32", window=16, sink_tokens=4, shift=HALF, max_rollback=99)
    seq.keep([0, 1, 2, 3, *range(30, 60)])
    q = normal(1, 2, 4, 32)
    expected, _ = shifted_attention(q, *model.stored(cache, seq, 0), HALF, 16, 4, jump=26)
    model.assert_close([seq.attend(0, q)], [expected], 2e-5)


def test_layers_without_a_rope_show_no_sinks_and_those_without_a_window_all():
    options = {"format": "float32", "window": [8, 8, 8, None], "sink_tokens": 2, "max_rollback": 99}
    cache, seq = filled(40, layers=4, shift=[HALF, kvx.Rope([]), None, None], **options)
    q = normal(1, 3, 4, 32)
    for layer, rule in (1, {"window": 8, "sink_tokens": 2}), (2, {"window": 8}), (3, {}):
        expected, _ = model.attention(q, *model.stored(cache, seq, layer), **rule)
        model.assert_close([seq.attend(layer, q)], [expected], 2e-5)


def test_shift_is_a_part_of_prefixes_and_snapshots(tmp_path):
    def make(**shift):
        return filled(40, window=64, sink_tokens=2, model_id="m", prefix_store=tmp_path, **shift)

    for own, other in ({"shift": HALF}, {}), ({}, {"shift": HALF}):
        salt = str(own)
        _, seq = make(**own)
        seq.publish(range(40), salt=salt)
        seq.save(tmp_path / "snapshot")
        assert len(make(**own)[0].match(range(40), salt=salt)) == 32
        assert len(make(**other)[0].match(range(40), salt=salt)) == 0
        assert len(make(**own)[0].load(tmp_path / "snapshot")) == 40
        with pytest.raises(kvx.SnapshotError, match=r"saved with(out)? shift"):
            make(**other)[0].load(tmp_path / "snapshot")


def test_refusals():
    def make(**options):
        return kvx.Cache(1, 2, 32, **{"window": 8, "sink_tokens": 1, "shift": HALF, **options})

    q = normal(0, 1, 2, 32)
    for call, error, message in [
        (lambda: make(shift=True), TypeError, "Only the adapters take True"),
        (lambda: make(sink_tokens=0), ValueError, "no window with sinks"),
        (lambda: make(window=None), ValueError, "no window with sinks"),
        (lambda: make(shift=kvx.Rope([1.0] * 17)), ValueError, "17 frequencies"),
        (lambda: make(shift=kvx.Rope([np.nan])), ValueError, "the frequency nan"),
        (lambda: make(shift=kvx.Rope([10_000])), ValueError, "radians a position"),
        (lambda: kvx.Rope(10_000.0), TypeError, "must be a list of numbers"),
        (lambda: kvx.Rope([1.0], "yes"), TypeError, "must be True or False"),
        (lambda: make().sequence().attend(0, q, k=q, v=q, alibi=8), ValueError, "has shift"),
    ]:
        with pytest.raises(error, match=message):
            call()
