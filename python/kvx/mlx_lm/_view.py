"""One layer's tokens as mlx-lm sees them, and attention over them as MLX defines it."""

from __future__ import annotations

import weakref
from typing import Any

import mlx.core as mx

from .. import _core
from .._adapter.view import KEYS, VALUES, LayerView, as_bool_mask
from .._batch import Batch
from .._frameworks import converter
from .._sequence import Sequence
from ._batch import MlxBatch
from ._host import HOST
from ._placeholder import Placeholder

_DENSE_REASON = "the model does not pass its keys and values straight to MLX's attention"
_FLOAT_TYPES = mx.float32, mx.float16, mx.bfloat16
_MASK_TYPES = mx.bool_, *_FLOAT_TYPES


class MlxView(LayerView):
    """A view that also carries its new tokens. It is valid until the layer changes again.

    The new tokens wait here until their queries come, so that one step stores them and attends.
    That step joins MLX's graph if it can. Otherwise its arrays are evaluated, and it runs at once.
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
        packed = {name: self._pack(padded) for name, padded in tokens.items()}
        if self._defer(batch, batch.distinct, packed, counts=self.counts) is None:
            self._evaluate(batch, packed)
            batch.with_room(lambda: batch.distinct.append(self.layer, **packed, counts=self.counts))
        batch.pending.expect_lengths(self.layer, self.lengths_after)

    def _pack(self, padded: Any) -> Any:
        """The rows one after another, without their padding: [all tokens, KV heads, dim]."""
        return mx.concatenate([padded[row, :count] for row, count in enumerate(self.counts)])

    def keys_and_values(self) -> tuple[Any, Any]:
        """Placeholders, or dense arrays for a model that needs those."""
        model_cache = self._current_batch().model_cache
        key_shape, value_shape = self.shapes()
        if model_cache.layout.is_latent and model_cache.fuses_latents:
            if self.new > 1:
                return self._copies(reason=None)  # The model's own code expands them.
            return Placeholder(self, KEYS, key_shape, self._dtypes[KEYS]), self._rotated_parts()
        if not model_cache.layout.is_fused:
            return self.dense()
        return (
            Placeholder(self, KEYS, key_shape, self._dtypes[KEYS]),
            Placeholder(self, VALUES, value_shape, self._dtypes[VALUES]),
        )

    def dense(self) -> tuple[Any, Any]:
        """Copies of the keys and of the values, [rows, KV heads, tokens, dim], padded with 0."""
        return self._copies(_DENSE_REASON)

    def _stored_batch(self) -> MlxBatch:
        """The view's batch, once it holds the new tokens."""
        batch = self._current_batch()
        batch.flush()
        batch.check_no_lost_steps(HOST.append_name)
        return batch

    def _rotated_parts(self) -> Any:
        """What `dense` gives for the values."""
        batch = self._stored_batch()
        to_mlx = converter(mx.zeros(1))
        rows = [
            mx.pad(to_mlx(self.read_rotated_parts(batch, row)), [self.padding(row), (0, 0), (0, 0)])
            for row in range(len(self.counts))
        ]
        return mx.stack(rows).swapaxes(1, 2).astype(self._dtypes[VALUES])

    def attend_to_latents(self, q: Any, scale: float, mask: Any) -> Any:
        """Takes what `attend` takes, and gives [rows, query heads, new tokens, head dim]."""
        batch = self._stored_batch()
        fits = q.ndim == 4 and (q.shape[0], q.shape[2]) == (len(self.counts), self.new)
        if not fits or min(self.counts) < self.new or not batch.model_cache.fuses_latents:
            return None
        queries, terms = q.swapaxes(1, 2), self._broadcast(mask)
        mx.eval(queries, terms)
        out = _core.attend_to_latents(batch.distinct._native, self.layer, queries, terms, scale)
        return converter(q)(out).swapaxes(1, 2)

    def _copies(self, reason: str | None) -> tuple[Any, Any]:
        batch = self._stored_batch()
        like = mx.zeros(1, self._dtypes[KEYS])
        keys = []
        values = []
        for row, (k, v) in enumerate(self.read_rows(batch, like, reason)):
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

        # For "causal", kvx's own window is the right one. See `Layer.make_mask`.
        positions = None
        if self.spec.window and not causal:
            positions = self.window_positions(batch, mask)
        if mask is not None:
            mask = self._broadcast(mask)

        inputs = {"q": q.swapaxes(1, 2), **self._take_unstored(batch)}
        options = {"causal": causal, "scale": scale, "sink_logits": sinks}
        if min(self.counts) == self.new:
            arguments = {**inputs, "mask": mask, "positions": positions, **options}
            out = self._step(batch, batch.distinct, arguments)
        else:
            out = self._attend_row_by_row(batch, inputs, mask, positions, options)
        batch.pending.expect_lengths(self.layer, self.lengths_after)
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
                arguments = self.row_arguments(row, inputs, mask, positions) | options
                out[row, :count] = self._step(batch, batch.sequences[row], arguments)
        return out

    def _step(self, batch: MlxBatch, target: Batch | Sequence, arguments: dict[str, Any]) -> Any:
        """The result of `target.attend` with those arguments."""
        settings = {name: arguments.get(name) for name in ("causal", "scale", "positions")}
        arrays = {
            name: x for name, x in arguments.items() if name not in settings and x is not None
        }
        out = self._defer(batch, target, arrays, **settings)
        if out is not None:
            return out
        self._evaluate(batch, arrays)
        return batch.with_room(lambda: target.attend(self.layer, **arguments))

    def _evaluate(self, batch: MlxBatch, arrays: dict[str, Any]) -> None:
        """Get ready for a direct call, which must not take the room of steps that are pending."""
        # All are evaluated together, as each evaluation is a round trip to the GPU.
        mx.eval(arrays)
        if batch.model_cache.graph.primitive is not None:
            batch.model_cache.graph.finish_all()
            batch.pending.finish()
            batch.check_no_lost_steps(HOST.append_name)

    def _defer(
        self, batch: MlxBatch, target: Batch | Sequence, arrays: dict[str, Any], **settings: Any
    ) -> Any:
        """Add a step to MLX's graph, and return its lazy result. None calls for a direct one."""
        graph = batch.model_cache.graph
        if graph.primitive is None or not self._would_be_taken(arrays, settings.get("scale")):
            return None
        step = batch.pending.defer(target._native, self.layer, **settings)
        if self.layer == 0 and "k" in arrays:
            batch.pending.has_room = step.claim_room(self.new)  # for all layers
        if not batch.pending.has_room:
            return None
        if graph.on_gpu and not step.can_encode(min(self.lengths_before), self._products(arrays)):
            return None
        return batch.pending.add(step, arrays, self.spec.value_dim)

    def _would_be_taken(self, arrays: dict[str, Any], scale: Any) -> bool:
        """Whether kvx takes these arguments. Only a direct call can raise an error in time."""
        spec = self.spec
        if not all(type(x) is mx.array and x.size > 0 for x in arrays.values()):
            return False
        query_heads = arrays["q"].shape[-2] if "q" in arrays else spec.kv_heads
        last_axes = {
            "q": (query_heads, spec.head_dim),
            "k": (spec.kv_heads, spec.head_dim),
            "v": (spec.kv_heads, spec.value_dim),
            "sink_logits": (query_heads,),
        }
        for name, x in arrays.items():
            if name == "mask":
                fits = x.shape[-3] in (1, query_heads) and x.dtype in _MASK_TYPES
            else:
                fits = x.shape[-2:] == last_axes[name] and x.dtype in _FLOAT_TYPES
            if not fits:
                return False
        if "k" in arrays and arrays["k"].shape[:-1] != arrays["v"].shape[:-1]:
            return False
        is_scale_finite = scale is None or (isinstance(scale, int | float) and abs(scale) < 1e38)
        return is_scale_finite and query_heads % spec.kv_heads == 0

    def _products(self, arrays: dict[str, Any]) -> float:
        """At most how many multiplications the step's attention takes."""
        if "q" not in arrays:
            return 0
        spec = self.spec
        rows = arrays["q"].size // spec.head_dim
        return float(rows * (self.past + self.new) * (spec.head_dim + spec.value_dim))

    def _broadcast(self, mask: Any) -> Any:
        heads = mask.shape[-3] if mask.ndim >= 3 else 1
        return mx.broadcast_to(mask, (len(self.counts), heads, self.new, self.past + self.new))

    def _shows_at_or_below(self, mask: Any, diagonal: int) -> bool:
        if mask is None:
            return True
        # This waits for MLX, so the layers of a pass share the answer.
        batch = self._current_batch()
        known = batch.read_mask
        if known is None or known[0]() is not mask or known[1] != diagonal:
            shows = bool(mx.tril(as_bool_mask(self._broadcast(mask)), diagonal).any())
            known = batch.read_mask = weakref.ref(mask), diagonal, shows
        return known[2]
