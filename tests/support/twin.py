"""A kvx sequence beside the plain Python lists that say what it must hold."""

import copy
import re

import kvx
import numpy as np

from support import model, sparse_model

HEADS, DIM = 2, 32
# Without exact copies, a row of kv4 may be rounded when it is stored, when its frame is fixed, and
# when it moves. Each time costs 0.11 on average, and a wrong row is off by 1.4.
KV4_ROW_ERROR = 0.33


class Twin:
    """The lists forget nothing, so a window is only a mask to them."""

    def __init__(self, cache, options):
        self.cache, self.seq, self.options = cache, cache.sequence(), options
        self.formats = {name: x for name, x in options.items() if name.endswith("format")}
        self.layers = [[] for _ in options["window"]]
        self.positions = [0]  # It has each token's position, and then the next one's.
        self.longest = 0  # This is its greatest length since it was last empty.
        self.edited = self.was_loaded = False

    def copy(self, seq):
        """Returns the twin of `seq`, which is a fork or a loaded copy of this twin's sequence."""
        twin = copy.copy(self)
        twin.seq, twin.layers = seq, [list(tokens) for tokens in self.layers]
        twin.positions = list(self.positions)
        return twin

    def __len__(self):
        return min(map(len, self.layers))

    @property
    def position(self):
        return self.positions[len(self)]

    def in_step(self):
        """Says whether some layers have tokens that others still lack."""
        return any(len(tokens) != len(self) for tokens in self.layers)

    def can_reach(self, length):
        """Says whether the windows must still hold what a rollback to `length` needs."""
        windowed = any(self.options["window"])
        return not windowed or length >= min(self.longest - self.options["max_rollback"], len(self))

    def tokens(self, k, v):
        """Returns each token's key and value as they are stored, and as their exact copies."""
        seq = kvx.Cache(1, HEADS, DIM, exact_tokens=(0, 1), **self.formats).sequence()
        seq.append(0, k, v)
        return list(zip(*seq.read(0, like=k), *seq.read(0, like=k, exact=True), strict=True))

    def add(self, layer, k, v):
        self.layers[layer] += self.tokens(k, v)
        self.longest = max(self.longest, len(self.layers[layer]))
        while len(self.positions) <= len(self.layers[layer]):
            self.positions.append(self.positions[-1] + 1)

    def truncate(self, length):
        self.positions = self.positions[: length + 1] if length or not len(self) else [0]
        self.layers = [tokens[:length] for tokens in self.layers]
        self.longest = self.longest if length else 0

    def accept(self, drafted, indices):
        base = len(self) - drafted
        self.layers = [own[:base] + [own[base + i] for i in indices] for own in self.layers]
        same = base + sum(index == i for i, index in enumerate(indices))
        self.positions[same:] = [self.positions[same] + i for i in range(len(self) - same + 1)]

    def keep(self, indices):
        self.positions = [self.positions[i] for i in (*indices, len(self))]
        self.layers = [[tokens[i] for i in indices] for tokens in self.layers]
        self.longest, self.edited = len(indices), True

    def dense(self, layer, parts=slice(2)):
        """Returns the stored keys and values as arrays, or with slice(2, 4) the exact ones."""
        sides = np.array(self.layers[layer], "f").reshape(-1, 4, HEADS, DIM).swapaxes(0, 1)
        for side, name in enumerate(["key", "value"]):
            if self.cache.buffers(layer)[f"{name}_format"] == "kv4":
                self.follow_kv4(layer, name, sides[side], given=sides[2 + side])
        return sides[parts]

    def follow_kv4(self, layer, side, rows, given):
        """How kv4 rounds a token depends on its history, so this takes the rows from the cache."""
        for start, stop in self.held_runs(layer):
            rows[start:stop] = self.seq.read(layer, start, stop)[side == "value"]
        held = self.held(self.cache, layer)
        if held.any():
            decoded, _ = model.stored_kv4(self.cache, self.seq, layer, side)
            np.testing.assert_allclose(rows[held], decoded[held], atol=1e-5)
        errors = np.linalg.norm(rows - given, axis=2)
        assert (errors <= KV4_ROW_ERROR * np.linalg.norm(given, axis=2)).all()

    def exact(self, layer):
        """Reads a layer with the exact copies that it still has, and checks each of them."""
        values, copies = self.dense(layer), self.dense(layer, slice(2, 4))
        for start, stop in self.held_runs(layer):
            values[:, start:stop] = self.seq.read(layer, start, stop, exact=True)
        assert (
            (values == copies).all((0, 2, 3)) | (values == self.dense(layer)).all((0, 2, 3))
        ).all()
        return values

    def held_runs(self, layer):
        """Returns the start and the stop of each run of tokens that the layer holds."""
        edges = np.diff(self.held(self.cache, layer), prepend=False, append=False)
        return np.flatnonzero(edges).reshape(-1, 2)

    def held(self, cache, layer):
        """Returns a mask of the tokens that no window has freed."""
        held = model.slots(cache, self.seq, layer) >= 0
        if self.was_loaded:  # A snapshot may lack a part of a block.
            try:
                self.seq.read(layer)
            except IndexError as error:
                first, end = map(int, re.findall(r"(?:token|from) (\d+)", str(error)))
                held[first:end] = False
        return held

    def check(self, layer, q, results, **options):
        """Compares the results of an attend call with attention over the lists."""
        window = {
            "window": self.options["window"][layer],
            "sink_tokens": self.options["sink_tokens"],
        }
        counts, tokens = kvx._core.exact_tokens(self.cache._native), len(self.layers[layer])
        if any(counts) and tokens:
            exact = self.exact(layer)
            # The first tokens count as exact only up to the first one that has lost its copy.
            has_copy = (exact == self.dense(layer, slice(2, 4))).all((0, 2, 3))
            first = min([counts[0], *np.flatnonzero(~has_copy)])
            seen = model.exact_for(len(q), tokens, first, counts[1], options.get("positions", ()))
            options["exact"] = *exact, seen
        if self.options.get("sparse") and len(q) == 1 and not window["window"]:
            options["mask"] = self.sparse_mask(layer, q, options.get("mask"))
        expected = model.attention(q, *self.dense(layer), **window, **options)[: len(results)]
        model.assert_close(results, expected, model.tolerance(self.options["format"]))

    def sparse_mask(self, layer, q, mask):
        """Narrows a mask to the chosen blocks. test_sparse.py checks the choice itself."""
        chosen, tokens = self.seq.chosen_blocks(layer), len(self.layers[layer])
        if chosen is None:
            return mask
        seen = sparse_model.mask_of(np.asarray(chosen), q.shape[1], tokens, self.cache.block_size)
        return seen if mask is None else seen & mask

    def check_contents(self, cache, layer):
        """Compares a layer's length, tokens and anchors with the lists."""
        assert (len(self.seq), self.seq.position) == (len(self), self.position)
        held, dense = self.held(cache, layer), self.dense(layer)
        window = self.options["window"][layer] or len(held)
        assert (
            held[: self.options["sink_tokens"]].all() and held[max(len(self) - window, 0) :].all()
        )
        for start, stop in self.held_runs(layer):
            assert np.array_equal(self.seq.read(layer, start, stop), dense[:, start:stop])
        if self.options.get("sparse") and not self.options["window"][layer]:
            anchors = sparse_model.anchors(dense[0], cache.block_size, self.options["sparse"])
            np.testing.assert_allclose(self.seq.read_anchors(layer), anchors, rtol=5e-4, atol=1e-6)
