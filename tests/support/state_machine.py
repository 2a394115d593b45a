"""Random operations against a model made of Python lists, with every free slot poisoned."""

import tempfile

import kvx
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support import model
from support.model import normal
from support.twin import Twin

LAYERS, HEADS, DIM = 2, 2, 32
picks = st.integers(0, 1000)
has_sequences = precondition(lambda self: self.sequences)


class Machine(RuleBasedStateMachine):
    def __init__(self, format):
        super().__init__()
        self.format, self.seed = format, 0
        self.sequences, self.views, self.published = [], [], []
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        self.folder.cleanup()

    @initialize(
        block_size=st.sampled_from([1, 3, 4, 16]),
        value_format=st.sampled_from([None, None, *model.FORMATS]),
        limit=st.sampled_from([None, 40_000]),
        spills=st.booleans(),
        exact=st.sampled_from([None, None, (2, 5)]),
        anchor=st.sampled_from([None, "quest", "mean"]),
        window=st.sampled_from([[None, None], [5, None], [1, 9], [7, 7]]),
        sinks=st.sampled_from([0, 2, 4]),
        rollback=st.sampled_from([0, 3, 8]),
    )
    def build(
        self, block_size, value_format, limit, spills, exact, anchor, window, sinks, rollback
    ):
        self.options = {
            "format": self.format,
            "value_format": value_format,
            "window": window,
            "sink_tokens": sinks if any(window) else 0,
            "max_rollback": rollback,
            "exact_tokens": exact,
        }
        if anchor and not all(window):
            # The budgets cover the exact tokens, which are otherwise seen only in part.
            local = 5 if exact else 32 if {"int4", "kv4"} & {self.format, value_format} else 2
            self.options["sparse"] = kvx.Sparse(anchor, "kv_head", 4, 4, local)
        spill_dir = self.folder.name if spills and limit else None
        limit = limit // 8 if spill_dir else limit
        block_size = model.usable_block_size(block_size, self.format, value_format)
        memory = {"block_size": block_size, "memory_limit": limit, "spill_dir": spill_dir}
        self.cache = kvx.Cache(LAYERS, HEADS, DIM, **memory, **self.options)
        self.limit, self.spills, self.queue = limit, bool(spill_dir), kvx.Queue()
        self.start()

    def random(self, *shape):
        self.seed += 1
        return normal(self.seed, *shape)

    def subset(self, among):
        return [index for index in among if self.random(1)[0] > -0.3]

    def pick(self, index):
        return self.sequences[index % len(self.sequences)]

    def fits(self, call, *arguments, **options):
        try:
            call(*arguments, **options)
            self.queue.sync()
        except kvx.CacheFullError:
            assert self.limit is not None and not self.spills
            return False
        return True

    def goes_back(self, twins, lengths, call, *arguments):
        """Within max_rollback it must. Past that it may refuse, and then changes nothing."""
        try:
            return self.fits(call, *arguments)
        except (ValueError, IndexError) as error:
            if any(twin.in_step() for twin in twins) and "mid-step" in str(error):
                return False
            assert "can go back to" in str(error) or "left the window" in str(error)
            assert not all(map(Twin.can_reach, twins, lengths))
            return False

    @precondition(lambda self: len(self.sequences) < 5)
    @rule()
    def start(self):
        self.sequences.append(Twin(self.cache, self.options))

    @has_sequences
    @rule(index=picks, count=st.integers(0, 20), layers=st.sampled_from([[0, 1]] * 6 + [[0], [1]]))
    def append(self, index, count, layers):
        twin = self.pick(index)
        for layer in layers:
            k, v = self.random(2, count, HEADS, DIM)
            if self.fits(twin.seq.append, layer, k, v):
                twin.add(layer, k, v)

    @has_sequences
    @rule(counts=st.lists(st.integers(0, 9), min_size=6, max_size=6), queued=st.booleans())
    def batch_step(self, counts, queued):
        counts = counts[: len(self.sequences)]
        batch, ends = self.cache.batch(twin.seq for twin in self.sequences), np.cumsum(counts)
        for layer in range(LAYERS):
            q, (k, v) = self.random(ends[-1], 4, DIM), self.random(2, ends[-1], HEADS, DIM)
            out, queue = np.empty_like(q), self.queue if queued else None
            if not self.fits(batch.attend, layer, q, k=k, v=v, counts=counts, out=out, queue=queue):
                return
            for twin, end, count in zip(self.sequences, ends, counts, strict=True):
                own = slice(end - count, end)
                twin.add(layer, k[own], v[own])
                twin.check(layer, q[own], [out[own]])

    @has_sequences
    @rule(index=picks, layer=st.integers(0, 1), queries=st.integers(1, 20), masked=st.booleans())
    def attend(self, index, layer, queries, masked):
        twin = self.pick(index)
        tokens = len(twin.layers[layer])
        q = self.random(min(queries, max(tokens, 1)), 6, DIM)
        mask = self.random(len(q), tokens) > -0.5 if masked else None
        try:
            results = twin.seq.attend(layer, q, mask=mask, return_lse=True)
        except ValueError as error:
            assert "window has freed" in str(error) and len(q) > 1
        else:
            twin.check(layer, q, results, mask=mask)

    @has_sequences
    @rule(index=picks, choices=st.lists(picks, min_size=2, max_size=9), leaf=picks)
    def verify_a_draft_tree(self, index, choices, leaf):
        twin = self.pick(index)
        if twin.in_step():
            return
        mask, depths = model.tree([choice % (node + 1) - 1 for node, choice in enumerate(choices)])
        length, positions = len(twin), twin.position + depths
        for layer in range(LAYERS):
            q, k, v = self.random(3, len(choices), HEADS, DIM)
            out = np.empty_like(q)
            if not self.fits(
                twin.seq.attend, layer, q, k=k, v=v, mask=mask, positions=positions, out=out
            ):
                return
            twin.add(layer, k, v)
            twin.check(layer, q, [out], mask=mask, positions=length + depths)
        path = np.flatnonzero(mask[leaf % len(choices)])
        if self.fits(twin.seq.accept, len(choices), path):
            twin.accept(len(choices), path)

    @has_sequences
    @rule(most=st.integers(0, 12))
    def accept_in_a_batch(self, most):
        twins = self.sequences
        drafted = [min(most, len(twin)) for twin in twins]
        chosen = [self.subset(range(count)) for count in drafted]
        bases = [len(twin) - count for twin, count in zip(twins, drafted, strict=True)]
        if self.goes_back(
            twins, bases, self.cache.batch(t.seq for t in twins).accept, drafted, chosen
        ):
            for twin, count, indices in zip(twins, drafted, chosen, strict=True):
                twin.accept(count, indices)

    @has_sequences
    @rule(first=picks, count=st.integers(1, 3))
    def keep(self, first, count):
        twins = [
            twin
            for twin in self.sequences[first % len(self.sequences) :][:count]
            if not twin.in_step()
        ]
        held = [
            np.flatnonzero(twin.held(self.cache, 0) & twin.held(self.cache, 1)) for twin in twins
        ]
        chosen = [self.subset(indices) for indices in held]
        if self.fits(self.cache.batch(twin.seq for twin in twins).keep, chosen):
            for twin, indices in zip(twins, chosen, strict=True):
                twin.keep(indices)

    @has_sequences
    @rule(
        index=picks,
        layer=st.integers(0, 1),
        start=picks,
        count=st.integers(0, 9),
        raw=st.booleans(),
    )
    def write(self, index, layer, start, count, raw):
        twin = self.pick(index)
        start %= len(twin.layers[layer]) + 1
        held = twin.held(self.cache, layer)[start : start + count]
        k, v = self.random(2, len(held), HEADS, DIM)
        call, tensors = twin.seq.write, (k, v)
        if raw and "kv4" not in twin.formats.values():
            source = kvx.Cache(1, HEADS, DIM, **twin.formats).sequence()
            source.append(0, k, v)
            call, tensors = twin.seq.write_codes, source.read_codes(0)
        if not held.all():
            with pytest.raises(IndexError, match="left the window"):
                call(layer, start, *tensors)
        elif self.fits(call, layer, start, *tensors):
            twin.layers[layer][start : start + len(k)] = twin.tokens(k, v)
            twin.edited |= len(k) > 0

    @has_sequences
    @rule(index=picks, removed=st.integers(0, 20))
    def truncate(self, index, removed):
        twin = self.pick(index)
        length = max(len(twin) - removed, 0)
        if self.goes_back([twin], [length], twin.seq.truncate, length):
            twin.truncate(length)

    @precondition(lambda self: 0 < len(self.sequences) < 6)
    @rule(index=picks)
    def fork(self, index):
        twin = self.pick(index)
        if twin.in_step():
            with pytest.raises(ValueError, match="mid-step"):
                twin.seq.fork()
        else:
            self.sequences.append(twin.copy(twin.seq.fork()))

    @precondition(lambda self: 0 < len(self.sequences) < 6)
    @rule(index=picks)
    def save_and_load(self, index):
        twin, path, loaded = self.pick(index), f"{self.folder.name}/snapshot", []
        if twin.in_step():
            return
        twin.seq.save(path)
        if self.fits(lambda: loaded.append(self.cache.load(path))):
            self.sequences.append(twin.copy(loaded[0]))
            self.sequences[-1].was_loaded = True

    @has_sequences
    @rule(index=picks)
    def publish(self, index):
        twin = self.pick(index)
        if twin.in_step() or twin.edited:
            return
        twin.seq.publish(range(len(twin)), salt=str(len(self.published)))
        pins = [model.slots(self.cache, twin.seq, layer) for layer in range(LAYERS)]
        self.published.append((twin.copy(None), pins))

    @precondition(lambda self: self.published and len(self.sequences) < 6)
    @rule(index=picks, tokens=st.integers(0, 60))
    def match(self, index, tokens):
        index %= len(self.published)
        twin = self.published[index][0].copy(self.cache.match(range(tokens), salt=str(index)))
        size = self.cache.block_size
        most = max(min(len(twin), tokens - 1), 0) // size * size
        may_lack = self.limit or any(self.options["window"]) or not self.published[index][1]
        assert len(twin.seq) == most or (may_lack and len(twin.seq) < most)
        twin.truncate(len(twin.seq))
        twin.longest = len(twin) + self.options["max_rollback"]  # it may have no tokens to spare
        self.sequences.append(twin)

    @has_sequences
    @rule(indices=st.lists(picks, min_size=6, max_size=6))
    def reorder(self, indices):
        twins = [twin for twin in self.sequences if not twin.in_step()]
        indices = [index % len(twins) for index in indices[: len(twins)]]
        self.cache.batch(twin.seq for twin in twins).reorder(indices)
        reordered = [twins[i].copy(twin.seq) for twin, i in zip(twins, indices, strict=True)]
        self.sequences = reordered + [twin for twin in self.sequences if twin.in_step()]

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
        pin = self.options["window"][layer], model.slots(self.cache, twin.seq, layer)
        self.views = [*self.views[-1:], (keys, twin.dense(layer)[0], pin)]

    @rule(chance=st.integers(0, 5), tokens=st.integers(0, 200))
    def reserve_or_clear(self, chance, tokens):
        if chance < 5:
            self.fits(self.cache.reserve, tokens)
            return
        self.cache.clear()
        self.published = [(twin, []) for twin, _ in self.published]
        self.views = [(keys, expected, (0, None)) for keys, expected, _ in self.views]
        for twin in self.sequences:
            twin.truncate(0)
            twin.positions = [0]

    @invariant()
    def holds_what_the_model_holds(self):
        sequences, blocks = [twin.seq for twin in self.sequences], set()
        for layer, window in enumerate(self.options["window"]):
            pinned = [slots for _, _, (own, slots) in self.views if own == window]
            offered = [pins[layer] for _, pins in self.published if pins]
            model.poison_free_slots(self.cache, sequences, layer, keep=pinned + offered)
            for twin in self.sequences:
                twin.check_contents(self.cache, layer)
                blocks.update((window, block) for block in np.asarray(twin.seq.block_table(layer)))
            blocks.update((window, slot // self.cache.block_size) for own in pinned for slot in own)
        for keys, expected, _ in self.views:
            assert np.array_equal(np.asarray(keys).astype("f"), expected)
        stats = self.cache.stats()
        assert (
            0 <= stats.used_blocks - sum(block >= 0 for _, block in blocks) <= stats.prefix_blocks
        )
        in_memory = stats.used_bytes - stats.spilled_bytes
        assert in_memory <= stats.resident_bytes <= (self.limit or stats.reserved_bytes)


def run_random_operations(format, examples, steps):
    """Runs `examples` histories of up to `steps` operations, the same each time."""
    options = settings(
        max_examples=examples,
        stateful_step_count=steps,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # Shrinking one failure takes minutes.
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(format), settings=options)
