"""The tokens that one layer shows a model, and attention over them."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt

from .._core import Array
from .._frameworks import dtype_name
from .batch import ModelBatch
from .host import Host

# The two sides of a view, as indices into a (keys, values) pair.
KEYS = 0
VALUES = 1

# An additive mask hides a token with minus infinity, or with any number up to this one.
_HIDING_SCORE = -1e4


def as_bool_mask(mask: Any) -> Any:
    """True where a boolean or additive mask, of any framework, shows a token."""
    if dtype_name(mask.dtype) == "bool":
        return mask
    return mask > _HIDING_SCORE


def left_padding(past: int, length: int) -> int:
    """How many of `past` columns are empty for a row that has `length` tokens."""
    return max(past - length, 0)


class LayerView(ABC):
    """What the host's own cache would return from one append to one layer, without the data.

    The model sees [rows, KV heads, past + new, dim]. The earlier tokens are padded on the left,
    and the new ones on the right. kvx stores neither of these paddings:

                 past    |  new
        row 0    a b c d | e f g     lengths_before 4, counts 3
        row 1    . . a b | c . .     lengths_before 2, counts 1

    A view goes on standing for these tokens when the batch changes. It has no reference to its
    batch, so that a subclass can choose a weak one.

    Attributes:
        spec: The layer's shapes and window.
        lengths_before: Each row's tokens before the append.
        counts: Each row's new tokens, without padding.
        lengths_after: Each row's tokens after the append.
        past: The columns for earlier tokens. A sliding layer shows only those in its window.
        new: The columns for new tokens.
    """

    __slots__ = (
        "counts",
        "edit_count",
        "layer",
        "lengths_after",
        "lengths_before",
        "new",
        "past",
        "spec",
    )

    def __init__(self, batch: ModelBatch, layer: int, new: int, counts: list[int]) -> None:
        """Describe an append that the batch has not stored yet."""
        self.layer = layer
        self.spec = batch.model_cache.layout.layers[layer]
        lengths = batch.lengths(layer)
        self.lengths_before = lengths
        self.counts = counts
        self.lengths_after = list(map(operator.add, lengths, counts))
        self.past = batch.shown_past(layer) if lengths else 0
        self.new = new
        self.edit_count = batch.edit_count

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the keys and of the values, as the model sees them."""
        spec = self.spec
        rows = len(self.counts)
        columns = self.past + self.new
        return (
            (rows, spec.kv_heads, columns, spec.head_dim),
            (rows, spec.kv_heads, columns, spec.value_dim),
        )

    def padding(self, row: int) -> tuple[int, int]:
        """The empty columns to the left and to the right of a row's tokens."""
        return left_padding(self.past, self.lengths_before[row]), self.new - self.counts[row]

    def is_latest(self, batch: ModelBatch) -> bool:
        """Whether the layer ends where the view does. kvx can attend only to such a view."""
        return batch.lengths(self.layer) == self.lengths_after

    def stale_error(self, host: Host) -> RuntimeError:
        """The error for a view whose tokens the batch cannot give any more."""
        return RuntimeError(
            f"The keys and values of layer {self.layer} were taken before the kvx cache "
            f"{host.stale_explanation}"
        )

    def read_rows(self, batch: ModelBatch, like: Any, reason: str | None) -> list[tuple[Any, Any]]:
        """Copy the view's tokens, for a model that does more with them than kvx can fuse.

        Args:
            batch: The view's batch, which has stored the new tokens.
            like: A tensor with the framework, the dtype and the device that the copies get.
            reason: Why attention is not fused, as a clause that can follow "because". None
                is for a copy that the model's own code needs whatever the cache.

        Returns:
            Each row's keys and values, [tokens, KV heads, dim], without padding.

        Raises:
            ValueError: The cache has an option that only fused attention obeys.
        """
        if reason is not None:
            batch.note_dense_fallback(reason)
        rows = []
        for row, sequence in enumerate(batch.sequences):
            start = max(self.lengths_before[row] - self.past, 0)
            stop = self.lengths_after[row]
            rows.append(sequence.read(self.layer, start, stop, like=like, exact=True))
        return rows

    def read_rotated_parts(self, batch: ModelBatch, row: int) -> Array:
        """For latent attention: one row's values, in float32, [tokens, 1, dim]."""
        return batch.sequences[row]._native.read_values(self.layer, 0)

    def widest_positions(self, queries: int) -> npt.NDArray[np.int64]:
        """[rows, queries], from which a window shows the whole view, so that only a mask counts."""
        return np.array(self.lengths_before, np.int64)[:, None].repeat(queries, 1)

    def window_positions(self, batch: ModelBatch, mask: Any) -> npt.NDArray[np.int64]:
        """The `positions` with which kvx's window hides nothing that the model's mask shows.

        Args:
            batch: The view's batch.
            mask: For `_shows_at_or_below`. It stands for [rows, heads, new, past + new], or None.

        Returns:
            [rows, new].
        """
        assert self.spec.window is not None
        positions = self.widest_positions(self.new)
        # A query's exact tokens are those just before its position, so the true positions are
        # better. They can be used if the mask shows nothing outside each query's window.
        if self.new > 1 and batch.model_cache.has_exact_tokens:
            last_outside_window = self.past - self.spec.window
            if not self._shows_at_or_below(mask, last_outside_window):
                positions += np.arange(self.new)
        return positions

    @abstractmethod
    def _shows_at_or_below(self, mask: Any, diagonal: int) -> bool:
        """Whether the mask may show any query i a column up to i + diagonal."""

    def row_arguments(
        self, row: int, inputs: dict[str, Any], mask: Any, positions: npt.NDArray[np.int64] | None
    ) -> dict[str, Any]:
        """One row's tensors, where padding or shared sequences rule out one call for all rows.

        Args:
            row: The row.
            inputs: "q", and "k" and "v" if they are not stored yet: [rows, tokens, heads, dim].
            mask: [rows, heads, queries, past + new], or None.
            positions: [rows, queries], or None.

        Returns:
            Keyword arguments of `Sequence.attend`, without the row's padding.
        """
        left, right = self.padding(row)
        queries = inputs["q"].shape[1] - right
        arguments = {name: tensor[row, :queries] for name, tensor in inputs.items()}
        if mask is not None:
            arguments["mask"] = mask[row, :, :queries, left : self.past + self.counts[row]]
        if positions is not None:
            arguments["positions"] = positions[row, :queries]
        return arguments
