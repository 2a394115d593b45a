"""A model's cache under torch.compile and torch.export.

A graph holds one operator for each `update`, and one for each attention. As it runs, those do what
the eager code does. So the graph knows nothing of the cache but a handle and its length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.comptime import comptime

from .. import _core
from .._adapter.view import VALUES
from .._frameworks import torch_converter
from .._handles import owner_of
from .._tracing import is_exporting
from ..torch._operators import CacheOperator, count_operator, define, detached, new_output
from ._attention import dense_attention
from ._batch import TorchBatch
from ._fusion import join_with_update, note_update
from ._gradients import refuse_backward, refuse_gradient
from ._graph_inputs import ANY_EDIT, LENGTH_OFFSET
from ._reshape import store_tokens
from ._view import TorchView

_to_torch = torch_converter()

# The kernels. Their q, k and v are [rows, tokens, heads, dim], as kvx takes them.
#
# They run just after a matrix product has emptied the CPU's caches, where each Python call costs
# microseconds. So a plain step goes straight to the bindings.


def _batch_of(handle: torch.Tensor) -> TorchBatch:
    batch: TorchBatch = owner_of("update", handle.tolist()[0])
    return batch


def _view_of(handle: torch.Tensor, layer: int, end: int, new: int) -> TorchView:
    number, edit_count = handle.tolist()
    batch = owner_of("update", number)
    view = TorchView.of_stored(batch, layer, end, new)
    # Keys and values that a graph returned may outlive an edit.
    if edit_count != ANY_EDIT and edit_count != batch.edit_count:
        view.edit_count = edit_count
    return view


def _run_update(handle: torch.Tensor, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
    store_tokens(_batch_of(handle), layer, k.transpose(1, 2), v.transpose(1, 2))


def _run_step(
    handle: Any, layer: int, end: int, q: Any, value_dim: int, mask: Any, scale: Any, k: Any, v: Any
) -> Any:
    """The attention of one new token, which it first stores if it is given.

    The model's mask must not stand for a window.
    """
    number, edit_count = handle.tolist()
    batch = owner_of("update", number)
    lengths = batch.layer_lengths
    is_next = lengths[layer] == (end if k is None else end - 1) and end > 1
    is_current = is_next and edit_count in (batch.edit_count, ANY_EDIT)
    # The first layer's update also checks the batch, and records the pass.
    if is_current and (layer or k is None) and batch.is_plain and q.is_cpu:
        attend = batch.distinct._target.attend
        try:
            out, _ = attend(layer, q, None, None, k=k, v=v, causal=False, scale=scale, mask=mask)
        except (ValueError, _core.CacheFullError):
            pass  # Nothing has changed, and the general code may know a way out.
        else:
            lengths[layer] = end
            return _to_torch(out)
    if k is not None:
        _run_update(handle, layer, k, v)
        return _run_step(handle, layer, end, q, value_dim, mask, scale, None, None)
    return _run_attend(handle, layer, end, 1, q, value_dim, mask, False, scale, None, None)


def _run_read(
    handle: torch.Tensor, layer: int, end: int, new: int, side: int, like: Any, reason: str
) -> torch.Tensor:
    return _view_of(handle, layer, end, new).dense(reason)[side].contiguous()


def _run_attend(
    handle: torch.Tensor,
    layer: int,
    end: int,
    new: int,
    q: torch.Tensor,
    value_dim: int,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sink_logits: torch.Tensor | None,
) -> torch.Tensor:
    view = _view_of(handle, layer, end, new)
    q = q.transpose(1, 2)
    out = view.attend(q, mask, causal, scale, softcap, sink_logits)
    if out is not None:
        return out.contiguous()
    k, v = view.dense("the model's attention is of a kind that kvx cannot fuse")
    return dense_attention(q, k, v, mask, causal, 0.0, scale, softcap, sink_logits)


_VIEW = "Tensor handle, int layer, SymInt end, SymInt new"
_update = CacheOperator(
    "model_update", "Tensor handle, int layer, Tensor k, Tensor v", "()", _run_update
)
_read = CacheOperator(
    "model_read",
    f"{_VIEW}, int side, Tensor like, str reason",
    "Tensor",
    _run_read,
    lambda *arguments: arguments[5].new_empty(arguments[5].shape),
)
_attend = CacheOperator(
    "model_attend",
    f"{_VIEW}, Tensor q, SymInt value_dim, Tensor? mask, bool causal, float? scale, "
    "float? softcap, Tensor? sink_logits",
    "Tensor",
    _run_attend,
    lambda handle, layer, end, new, q, value_dim, *_: new_output(q, value_dim, None),
)
_step = CacheOperator(
    "model_step",
    "Tensor handle, int layer, SymInt end, Tensor q, SymInt value_dim, Tensor? mask, float? scale, "
    "Tensor? k, Tensor? v",
    "Tensor",
    _run_step,
    lambda handle, layer, end, q, value_dim, *_: new_output(q, value_dim, None),
)
# torch.compile traces a backward pass ahead of time. An operator raises only once that runs.
gradient = define(
    "model_gradient", "(Tensor gradient) -> Tensor", refuse_gradient, lambda x: x.new_empty(())
)
_length = count_operator(
    "model_length",
    "Tensor handle, int layer",
    lambda handle, layer: _batch_of(handle).layer_lengths[layer],
)


# What torch traces


def _handle(batch: TorchBatch) -> torch.Tensor:
    inputs = batch.graph_inputs
    handle: torch.Tensor = inputs.lasting_handle if is_exporting() else inputs.handle
    return handle


def length(batch: TorchBatch, layer: int) -> int:
    """The layer's tokens at this point of the graph."""
    if is_exporting():  # An exported program has no inputs but the user's.
        return _length(_handle(batch), layer)
    inputs = batch.graph_inputs
    count: int = inputs.length.shape[0] - LENGTH_OFFSET + inputs.further[layer]
    return count


class TracedView:
    """What a placeholder needs of a `TorchView`, for one that exists only once the graph runs."""

    def __init__(
        self, batch: TorchBatch, layer: int, new: int, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        """The two tensors have the shapes of the keys and of the values, but for their tokens."""
        self.handle = _handle(batch)
        self.layer = layer
        self.end = length(batch, layer)
        self.new = new
        self.dtype = keys.dtype
        self.device = keys.device
        self._with_grad = [x for x in (keys, values) if x.requires_grad]
        rows, self.kv_heads = keys.shape[:2]
        spec = batch.model_cache.layout.layers[layer]
        self._has_window = spec.window is not None
        columns = spec.visible_past(self.end - new) + new
        self._shapes = [(rows, self.kv_heads, columns, x.shape[3]) for x in (keys, values)]

    def shapes(self) -> list[tuple[int, int, int, int]]:
        return self._shapes

    def shows_same_tokens(self, other: Any) -> bool:
        is_alike = isinstance(other, TracedView) and other.handle is self.handle
        return is_alike and (other.layer, other.end, other.new) == (self.layer, self.end, self.new)

    def dense_side(self, side: int, reason: str) -> torch.Tensor:
        like = torch.empty((), dtype=self.dtype, device=self.device).expand(self._shapes[side])
        dense = _read(self.handle, self.layer, self.end, self.new, side, like, reason)
        return refuse_backward(dense, self._with_grad)

    def attend(
        self,
        q: torch.Tensor,
        mask: torch.Tensor | None,
        causal: bool,
        scale: float | None,
        softcap: float | None = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As `TorchView.attend`. What that cannot fuse, the kernel computes from dense copies."""
        inputs = [q, *self._with_grad]
        q, mask = detached(q).transpose(1, 2), detached(mask)
        value_dim = self._shapes[VALUES][3]
        has_plain_scores = not causal and softcap is None and sink_logits is None
        has_plain_mask = mask is None or (mask.ndim == 4 and not self._has_window)
        if has_plain_scores and has_plain_mask and self.new == 1 and q.shape[1] == 1:
            if mask is not None:  # kvx would align a narrower mask with the last token.
                mask = mask.expand(-1, -1, -1, self.end)
            out = _step(self.handle, self.layer, self.end, q, value_dim, mask, scale, None, None)
            comptime(join_with_update)
        else:
            view = self.handle, self.layer, self.end, self.new
            out = _attend(*view, q, value_dim, mask, causal, scale, softcap, detached(sink_logits))
        return refuse_backward(out, inputs)


def update(batch: TorchBatch, layer: int, k: torch.Tensor, v: torch.Tensor) -> TracedView:
    """Store new tokens, and return the view that ends with them."""
    _update(_handle(batch), layer, detached(k).transpose(1, 2), detached(v).transpose(1, 2))
    comptime(note_update)
    new = k.shape[2]
    if not is_exporting():
        inputs = batch.graph_inputs
        further = list(inputs.further)
        further[layer] += new
        inputs.further = tuple(further)
    return TracedView(batch, layer, new, k, v)


def stored(batch: TorchBatch, layer: int) -> TracedView:
    """The view of what a started batch holds."""
    spec = batch.model_cache.layout.layers[layer]
    device = batch.other_devices.get(layer, batch.device)
    keys, values = (
        torch.empty(len(batch.sequences), spec.kv_heads, 0, dim, dtype=batch.dtype, device=device)
        for dim in (spec.head_dim, spec.value_dim)
    )
    return TracedView(batch, layer, 0, keys, values)
