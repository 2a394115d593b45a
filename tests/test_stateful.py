"""Random operations against a model made of Python lists, with every free slot poisoned."""

import kvx
import model
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from model import normal

LAYERS, HEADS, DIM = 2, 2, 32
picks = st.integers(0, 1000)
has_sequences = precondition(lambda self: self.sequences)


class Twin:
    """A kvx sequence, and for each layer the list of (key, value) that it must hold."""

    def __init__(self, seq, layers):
        self.seq, self.layers = seq, [list(tokens) for tokens in layers]

    def __len__(self):
        return min(map(len, self.layers))

    def in_step(self):
        return any(len(tokens) != len(self) for tokens in self.layers)

    def dense(self, layer):
        return np.array(self.layers[layer], "f").reshape(-1, 2, HEADS, DIM).swapaxes(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self, format):
        super().__init__()
        self.format, self.seed = format, 0
        self.sequences, self.views = [], []

    @initialize(
        block_size=st.sampled_from([1, 3, 4, 16]),
        value_format=st.sampled_from([None, None, *model.FORMATS]),
        limit=st.sampled_from([None, 40_000]),
    )
    def build(self, block_size, value_format, limit):
        formats = {"format": self.format, "value_format": value_format}
        self.cache = kvx.Cache(
            LAYERS, HEADS, DIM, block_size=block_size, memory_limit=limit, **formats
        )
        self.quantizer, self.limit = kvx.Cache(1, HEADS, DIM, **formats), limit
        self.start()

    def random(self, *shape):
        self.seed += 1
        return normal(self.seed, *shape)

    def quantized(self, k, v):
        """What storing a token once gives. test_formats.py checks that against other quantizers."""
        seq = self.quantizer.sequence()
        seq.append(0, k, v)
        return list(zip(*map(np.asarray, seq.read(0)), strict=True))

    def pick(self, index):
        return self.sequences[index % len(self.sequences)]

    def fits(self, call):
        try:
            call()
        except kvx.CacheFullError:
            assert self.limit is not None
            return False
        return True

    @precondition(lambda self: len(self.sequences) < 5)
    @rule()
    def start(self):
        self.sequences.append(Twin(self.cache.sequence(), [[]] * LAYERS))

    @has_sequences
    @rule(index=picks, count=st.integers(0, 20), layers=st.sampled_from([[0, 1]] * 4 + [[0], [1]]))
    def append(self, index, count, layers):
        twin = self.pick(index)
        for layer in layers:
            k, v = self.random(2, count, HEADS, DIM)
            if self.fits(lambda: twin.seq.append(layer, k, v)):  # noqa: B023
                twin.layers[layer] += self.quantized(k, v)

    @has_sequences
    @rule(counts=st.lists(st.integers(0, 9), min_size=6, max_size=6))
    def batch_step(self, counts):
        counts = counts[: len(self.sequences)]
        batch, ends = self.cache.batch(twin.seq for twin in self.sequences), np.cumsum(counts)
        for layer in range(LAYERS):
            q, (k, v) = self.random(ends[-1], 4, DIM), self.random(2, ends[-1], HEADS, DIM)
            out = np.empty_like(q)
            if not self.fits(lambda: batch.attend(layer, q, k=k, v=v, counts=counts, out=out)):  # noqa: B023
                return
            for twin, end, count in zip(self.sequences, ends, counts, strict=True):
                own = slice(end - count, end)
                twin.layers[layer] += self.quantized(k[own], v[own])
                expected, _ = model.attention(q[own], *twin.dense(layer))
                model.assert_close([out[own]], [expected], model.tolerance(self.format))

    @has_sequences
    @rule(index=picks, layer=st.integers(0, 1), queries=st.integers(1, 20), masked=st.booleans())
    def attend(self, index, layer, queries, masked):
        twin = self.pick(index)
        tokens = len(twin.layers[layer])
        q = self.random(min(queries, max(tokens, 1)), 6, DIM)
        mask = self.random(len(q), tokens) > -0.5 if masked else None
        results = twin.seq.attend(layer, q, mask=mask, return_lse=True)
        expected = model.attention(q, *twin.dense(layer), mask=mask)
        model.assert_close(results, expected, model.tolerance(self.format))

    @has_sequences
    @rule(index=picks, removed=st.integers(0, 20))
    def truncate(self, index, removed):
        twin = self.pick(index)
        length = max(len(twin) - removed, 0)
        twin.seq.truncate(length)
        twin.layers = [tokens[:length] for tokens in twin.layers]

    @precondition(lambda self: 0 < len(self.sequences) < 6)
    @rule(index=picks)
    def fork(self, index):
        twin = self.pick(index)
        if twin.in_step():
            with pytest.raises(ValueError, match="mid-step"):
                twin.seq.fork()
        else:
            self.sequences.append(Twin(twin.seq.fork(), twin.layers))

    @has_sequences
    @rule(indices=st.lists(picks, min_size=6, max_size=6))
    def reorder(self, indices):
        twins = [twin for twin in self.sequences if not twin.in_step()]
        indices = [index % len(twins) for index in indices[: len(twins)]]
        self.cache.batch(twin.seq for twin in twins).reorder(indices)
        for twin, layers in zip(twins, [twins[i].layers for i in indices], strict=True):
            twin.layers = [list(tokens) for tokens in layers]

    @precondition(lambda self: len(self.sequences) > 1)
    @rule(index=picks, explicitly=st.booleans())
    def free(self, index, explicitly):
        twin = self.sequences.pop(index % len(self.sequences))
        if explicitly:
            twin.seq.free()

    @has_sequences
    @rule(index=picks, layer=st.integers(0, 1))
    def view(self, index, layer):
        twin = self.pick(index)
        try:
            keys, _ = twin.seq.view(layer)
        except ValueError as error:
            assert "Use read" in str(error)
            return
        slots = model.slots(self.cache, twin.seq, layer)
        self.views = [*self.views[-1:], (keys, twin.dense(layer)[0], slots)]

    @rule(chance=st.integers(0, 5), tokens=st.integers(0, 200))
    def reserve_or_clear(self, chance, tokens):
        if chance < 5:
            self.fits(lambda: self.cache.reserve(tokens))
            return
        self.cache.clear()
        self.views = [(keys, expected, slots[:0]) for keys, expected, slots in self.views]
        for twin in self.sequences:
            twin.layers = [[] for _ in range(LAYERS)]

    @invariant()
    def holds_what_the_model_holds(self):
        sequences, pinned = [twin.seq for twin in self.sequences], [v[2] for v in self.views]
        for layer in range(LAYERS):
            model.poison_free_slots(self.cache, sequences, layer, keep=pinned)
            for twin in self.sequences:
                assert len(twin.seq) == len(twin)
                assert np.array_equal(twin.seq.read(layer), twin.dense(layer))
        for keys, expected, _ in self.views:
            assert np.array_equal(np.asarray(keys).astype("f"), expected)
        blocks = {block for seq in sequences for block in np.asarray(seq.block_table(0))}
        blocks.update(slot // self.cache.block_size for slots in pinned for slot in slots)
        stats = self.cache.stats()
        assert stats.used_blocks == len(blocks)
        assert stats.used_bytes <= stats.resident_bytes <= (self.limit or stats.reserved_bytes)


@pytest.mark.parametrize("format", model.FORMATS)
def test_random_operations(format):
    run_state_machine_as_test(
        lambda: Machine(format),
        settings=settings(
            max_examples=30,
            stateful_step_count=40,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
