"""A kvx sequence beside the plain Python lists that say what it must hold."""

import copy
import re

import model
import numpy as np
from helpers import quantized

HEADS, DIM = 2, 32


class Twin:
    """The lists forget nothing, so a window is only a mask to them."""

    def __init__(self, seq, options):
        self.seq, self.options = seq, options
        self.formats = {name: x for name, x in options.items() if name.endswith("format")}
        self.layers = [[] for _ in options["window"]]
        self.positions = [0]  # of each token, and of the next
        self.longest = 0  # since it was last empty
        self.edited = self.was_loaded = False

    def copy(self, seq):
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
        return any(len(tokens) != len(self) for tokens in self.layers)

    def can_reach(self, length):
        windowed = any(self.options["window"])
        return not windowed or length >= min(self.longest - self.options["max_rollback"], len(self))

    def tokens(self, k, v):
        return list(zip(*quantized(k, v, **self.formats), strict=True))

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

    def dense(self, layer):
        return np.array(self.layers[layer], "f").reshape(-1, 2, HEADS, DIM).swapaxes(0, 1)

    def held(self, cache, layer):
        held = model.slots(cache, self.seq, layer) >= 0
        if self.was_loaded:  # a snapshot may lack a part of a block
            try:
                self.seq.read(layer)
            except IndexError as error:
                first, end = map(int, re.findall(r"(?:token|from) (\d+)", str(error)))
                held[first:end] = False
        return held

    def check(self, layer, q, results, **options):
        window = {
            "window": self.options["window"][layer],
            "sink_tokens": self.options["sink_tokens"],
        }
        expected = model.attention(q, *self.dense(layer), **window, **options)[: len(results)]
        model.assert_close(results, expected, model.tolerance(self.options["format"]))

    def check_contents(self, cache, layer):
        assert (len(self.seq), self.seq.position) == (len(self), self.position)
        held, dense = self.held(cache, layer), self.dense(layer)
        window = self.options["window"][layer] or len(held)
        assert (
            held[: self.options["sink_tokens"]].all() and held[max(len(self) - window, 0) :].all()
        )
        edges = np.flatnonzero(np.diff(held, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            assert np.array_equal(self.seq.read(layer, start, stop), dense[:, start:stop])
