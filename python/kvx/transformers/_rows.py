"""The rows of a model's batch, as kvx sequences. Tensors are [batch, heads, tokens, dim]."""

from __future__ import annotations

from typing import Any

import torch

from .. import _core
from .._cache import Cache
from .._frameworks import converter, torch_converter
from .._sequence import Sequence

torch_converter()  # opens the quick way in
_swap = _core.swap_middle_axes


def _same(tensors: tuple[torch.Tensor | None, ...], row: int, other: int) -> bool:
    return all(x is None or torch.equal(x[row], x[other]) for x in tensors)


class Rows:
    """Neighbouring rows share one sequence for as long as they are given the same tokens.

    transformers repeats a prompt for its beams before the prefill. This way it is stored, and
    attended to, once.
    """

    def __init__(self, cache: Cache, sequences: list[Sequence]) -> None:
        self._cache = cache
        self._set(sequences)

    def _set(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self._leaders = [i for i, own in enumerate(sequences) if not self._follows(i)]
        self.distinct = self._cache.batch(sequences[i] for i in self._leaders)
        self._sharing = len(self._leaders) < len(sequences)

    def _follows(self, row: int) -> bool:
        return row > 0 and self.sequences[row] is self.sequences[row - 1]

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        if self._sharing:
            sequences: list[Sequence] = []
            for row, own in enumerate(self.sequences):
                if not self._follows(row):
                    sequences.append(own)
                elif _same((k, v), row, row - 1):
                    sequences.append(sequences[-1])
                else:
                    sequences.append(own._fork_in_mid_step())
            self._set(sequences)
        if self._sharing:
            k, v = k[self._leaders], v[self._leaders]
        self.distinct.append(layer, _swap(k), _swap(v))

    def attend(
        self, layer: int, q: torch.Tensor, mask: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        """The result is [batch, tokens, heads, dim]."""
        if not self._sharing:
            out: torch.Tensor = converter(q)(
                self.distinct.attend(layer, _swap(q), mask=mask, **options)
            )
            return out
        results: list[torch.Tensor] = []
        for row, sequence in enumerate(self.sequences):
            if self._follows(row) and _same((q, mask), row, row - 1):
                results.append(results[-1])
                continue
            own = None if mask is None else mask[row]
            results.append(sequence.attend(layer, q[row].transpose(0, 1), mask=own, **options))
        return torch.stack(results)

    def select(self, rows: list[int]) -> None:
        if len(rows) == len(self.sequences) and not self._sharing:
            self.distinct.reorder(rows)
        else:
            self._set([self.sequences[row].fork() for row in rows])

    def fork(self) -> Rows:
        return Rows(self._cache, [sequence.fork() for sequence in self.sequences])
