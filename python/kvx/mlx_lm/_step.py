"""One layer's new tokens, and attention over them as MLX defines it."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from ._handle import Handle
from ._rows import Rows


def past_width(rows: Rows, layer: int, lengths: list[int]) -> int:
    """How many earlier tokens the model is shown."""
    window = rows.pool.layers[layer].window
    longest = max(lengths, default=0)
    return min(longest, window - 1) if window else longest


class Step:
    """The model sees `past` earlier tokens, padded on the left, then `new`, padded on the right.

    Handing an array to kvx makes MLX evaluate it, so the tokens wait to be stored until their
    queries come, and one call does both.
    """

    def __init__(self, rows: Rows, layer: int, k: Any, v: Any, counts: list[int]) -> None:
        self._rows = weakref.ref(rows)
        self._layer = layer
        self._before = rows.lengths(layer)
        self._counts = counts  # the new tokens of each row that are no padding
        self._past, self._new = past_width(rows, layer, self._before), k.shape[2]
        self._shapes = [(*x.shape[:2], self._past + self._new, x.shape[3]) for x in (k, v)]
        self._dtypes = k.dtype, v.dtype
        self._tokens: dict[str, Any] = {"k": k.swapaxes(1, 2), "v": v.swapaxes(1, 2)}
        rows.note_append()
        rows.unstored = self._store

    def keys_and_values(self) -> tuple[Any, Any]:
        if not self._current().pool.fused:
            return self.dense()
        keys, values = (Handle(self, i, self._shapes[i], self._dtypes[i]) for i in (0, 1))
        return keys, values

    def _current(self) -> Rows:
        rows = self._rows()
        if rows is not None and rows.unstored == self._store:
            return rows
        ends = [length + count for length, count in zip(self._before, self._counts, strict=True)]
        if rows is None or rows.lengths(self._layer) != ends:
            raise RuntimeError(
                "These keys and values were taken before the kvx cache last changed. Use the ones "
                "that update_and_fetch returned last."
            )
        return rows

    def _take_tokens(self, rows: Rows) -> dict[str, Any]:
        tokens, self._tokens = self._tokens, {}
        if tokens:
            rows.unstored = None
        return tokens

    def _store(self) -> None:
        rows = self._rows()
        assert rows is not None  # only they call this
        tokens = self._take_tokens(rows)
        mx.eval(tokens)
        k, v = (
            mx.concatenate([x[row, :count] for row, count in enumerate(self._counts)])
            for x in tokens.values()
        )
        rows.batch.append(self._layer, k, v, counts=self._counts)

    def dense(self) -> tuple[Any, Any]:
        rows = self._current()
        reason = "the model does not pass its keys and values straight to MLX's attention"
        if rows.pool.imposed_window or rows.pool.cache._shared.sparse:
            wish = "apply the window" if rows.pool.imposed_window else "attend sparsely"
            raise ValueError(f"kvx cannot {wish}, because {reason}. Leave it out.")
        warnings.warn(
            f"kvx copies the cache into dense arrays, because {reason}. The results are right, but "
            "slow.",
            RuntimeWarning,
            stacklevel=1,
        )
        rows.settle()
        like, sides = mx.zeros(1, self._dtypes[0]), []
        for sequence, length, count in zip(rows.sequences, self._before, self._counts, strict=True):
            shown = min(length, self._past)
            padding = [(self._past - shown, self._new - count), (0, 0), (0, 0)]
            pair = sequence.read(self._layer, length - shown, like=like, exact=True)
            sides.append([mx.pad(x, padding).swapaxes(0, 1) for x in pair])
        keys, values = (mx.stack(list(side)) for side in zip(*sides, strict=True))
        return keys, values.astype(self._dtypes[1])

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> Any:
        rows = self._current()
        if q.ndim != 4 or (q.shape[0], q.shape[2]) != (len(self._counts), self._new):
            return None
        if isinstance(mask, str) and mask != "causal":
            return None
        options = {"causal": isinstance(mask, str), "scale": scale, "sink_logits": sinks}
        mask, positions = None if options["causal"] else mask, None
        if mask is not None:
            mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
            mask = mx.broadcast_to(mask, (len(q), mask.shape[1], self._new, self._past + self._new))
        if (window := rows.pool.layers[self._layer].window) and not options["causal"]:
            # Placed where the first is, the queries see all that the model was shown.
            positions = np.repeat(np.array(self._before)[:, None], self._new, 1)
            if rows.pool.has_exact_tokens and mask is not None and self._new > 1:
                shown = mask if mask.dtype == mx.bool_ else mask > -1e4
                if not mx.tril(shown, self._past - window).any():
                    positions += np.arange(self._new)  # each has its own exact tokens
        q, tokens = q.swapaxes(1, 2), self._take_tokens(rows)
        mx.eval(q, tokens, mask, sinks)  # at once, as each would be a trip to the GPU
        if min(self._counts) == self._new:
            out = rows.batch.attend(
                self._layer, q, mask=mask, positions=positions, **tokens, **options
            )
            return out.swapaxes(1, 2)

        out = mx.zeros((*q.shape[:3], self._shapes[1][3]), q.dtype)
        for row, (length, count) in enumerate(zip(self._before, self._counts, strict=True)):
            if count == 0:
                continue
            own = {name: x[row, :count] for name, x in tokens.items()}
            if mask is not None:
                own["mask"] = mask[row, :, :count, max(self._past - length, 0) : self._past + count]
            if positions is not None:
                own["positions"] = positions[row, :count]
            out[row, :count] = rows.sequences[row].attend(
                self._layer, q[row, :count], **own, **options
            )
        return out.swapaxes(1, 2)
