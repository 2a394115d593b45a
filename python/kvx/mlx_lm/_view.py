"""One layer's tokens as mlx-lm sees them, and attention over them as MLX defines it."""

from __future__ import annotations

import weakref
from typing import Any

import mlx.core as mx

from .._adapter.view import KEYS, VALUES, LayerView, as_bool_mask
from ._batch import MlxBatch
from ._host import HOST
from ._placeholder import Placeholder

_DENSE_REASON = "the model does not pass its keys and values straight to MLX's attention"


class MlxView(LayerView):
    """A view that also carries its new tokens. It is valid until the layer changes again.

    Handing an array to kvx makes MLX evaluate it. So the new tokens wait here until their queries
    come, and then one call stores them and attends.
    """

    __slots__ = ("_batch", "_dtypes", "_unstored")

    def __init__(self, batch: MlxBatch, layer: int, k: Any, v: Any, counts: list[int]) -> None:
        """Defer the append of `k` and `v`, which are [rows, KV heads, new tokens, dim]."""
        LayerView.__init__(self, batch, layer, k.shape[2], counts)
        # The batch refers to this view, and a cycle would keep its blocks after it is dropped.
        self._batch = weakref.ref(batch)
        self._dtypes = (k.dtype, v.dtype)
        self._unstored: dict[str, Any] = {"k": k.swapaxes(1, 2), "v": v.swapaxes(1, 2)}
        batch.defer_append(self._store)

    def _current_batch(self) -> MlxBatch:
        """The view's batch. It raises RuntimeError if the view is stale."""
        batch = self._batch()
        if batch is not None and (batch.deferred_append == self._store or self.is_latest(batch)):
            return batch
        raise self.stale_error(HOST)

    def _take_unstored(self, batch: MlxBatch) -> dict[str, Any]:
        """The new "k" and "v" for the caller to store, or nothing if they have been taken."""
        tokens = self._unstored
        if tokens:
            self._unstored = {}
            batch.deferred_append = None
        return tokens

    def _store(self) -> None:
        """Store the new tokens without attending. Only the batch calls this."""
        batch = self._batch()
        assert batch is not None
        tokens = self._take_unstored(batch)
        mx.eval(tokens)
        k = self._pack(tokens["k"])
        v = self._pack(tokens["v"])
        batch.distinct.append(self.layer, k, v, counts=self.counts)

    def _pack(self, padded: Any) -> Any:
        """The rows one after another, without their padding: [all tokens, KV heads, dim]."""
        return mx.concatenate([padded[row, :count] for row, count in enumerate(self.counts)])

    def keys_and_values(self) -> tuple[Any, Any]:
        """Placeholders, or dense arrays for a model that needs those."""
        if not self._current_batch().model_cache.layout.is_fused:
            return self.dense()
        key_shape, value_shape = self.shapes()
        return (
            Placeholder(self, KEYS, key_shape, self._dtypes[KEYS]),
            Placeholder(self, VALUES, value_shape, self._dtypes[VALUES]),
        )

    def dense(self) -> tuple[Any, Any]:
        """Copies of the keys and of the values, [rows, KV heads, tokens, dim], padded with 0."""
        batch = self._current_batch()
        batch.flush()
        like = mx.zeros(1, self._dtypes[KEYS])
        keys = []
        values = []
        for row, (k, v) in enumerate(self.read_rows(batch, like, _DENSE_REASON)):
            widths = [self.padding(row), (0, 0), (0, 0)]
            keys.append(mx.pad(k, widths).swapaxes(0, 1))
            values.append(mx.pad(v, widths).swapaxes(0, 1))
        return mx.stack(keys), mx.stack(values).astype(self._dtypes[VALUES])

    def attend(self, q: Any, scale: float, mask: Any, sinks: Any) -> Any:
        """Fused attention over the view. It stores the new tokens too.

        Args:
            q: [rows, query heads, new tokens, dim].
            scale: Multiplies the scores.
            mask: None, "causal", or an array that broadcasts to [rows, heads, queries, tokens].
            sinks: The sink logits, [query heads], or None.

        Returns:
            [rows, query heads, new tokens, value dim], or None where only dense arrays give MLX's
            result.
        """
        batch = self._current_batch()
        rows = len(self.counts)
        if q.ndim != 4 or q.shape[0] != rows or q.shape[2] != self.new:
            return None
        causal = isinstance(mask, str)
        if causal:
            if mask != "causal":
                return None
            mask = None
        elif mask is not None:
            mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
            mask = mx.broadcast_to(mask, (rows, mask.shape[1], self.new, self.past + self.new))

        # For "causal", kvx's own window is the right one. See `Layer.make_mask`.
        positions = None
        if self.spec.window and not causal:
            positions = self.window_positions(batch, mask)

        inputs = {"q": q.swapaxes(1, 2), **self._take_unstored(batch)}
        options = {"causal": causal, "scale": scale, "sink_logits": sinks}
        # All are evaluated together, as each evaluation is a round trip to the GPU.
        mx.eval(inputs, mask, sinks)
        if min(self.counts) == self.new:
            out = batch.distinct.attend(
                self.layer, mask=mask, positions=positions, **inputs, **options
            )
        else:
            out = self._attend_row_by_row(batch, inputs, mask, positions, options)
        return out.swapaxes(1, 2)

    def _attend_row_by_row(
        self,
        batch: MlxBatch,
        inputs: dict[str, Any],
        mask: Any,
        positions: Any,
        options: dict[str, Any],
    ) -> Any:
        """For rows with padding on the right. The results for the padding are 0."""
        q = inputs["q"]
        out = mx.zeros((*q.shape[:3], self.spec.value_dim), q.dtype)
        for row, count in enumerate(self.counts):
            if count > 0:
                out[row, :count] = self.attend_row(batch, row, inputs, mask, positions, options)
        return out

    def _shows_at_or_below(self, mask: Any, diagonal: int) -> bool:
        if mask is None:
            return True
        return bool(mx.tril(as_bool_mask(mask), diagonal).any())
