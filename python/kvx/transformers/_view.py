"""One layer's tokens as transformers sees them, and attention over them as torch defines it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .. import _core
from .._adapter.view import LayerView, as_bool_mask
from .._frameworks import converter
from . import _first_chunk
from ._batch import TorchBatch, equals_previous_row
from ._gradients import refuse_backward
from ._host import HOST
from ._implementation import implementation_that_fuses

# The edit count of a view that no longer reads from its batch.
_DETACHED = -1


def _moved(x: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    """`x` on that device. The axes along which it is only repeated are not copied out."""
    if x is None:
        return None
    distinct = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    return x[distinct].to(device).expand(x.shape)


class TorchView(LayerView):
    """A view that stays readable after later appends, as the tensors of a DynamicCache do."""

    __slots__ = ("__weakref__", "_dense", "_first_chunk", "_inputs_with_grad", "batch")

    def __init__(self, batch: TorchBatch, layer: int, new: int = 0) -> None:
        """Describe an append of `new` tokens to every row. With none, it shows what is stored."""
        LayerView.__init__(self, batch, layer, new, [new] * len(batch.sequences))
        self.batch = batch
        self._inputs_with_grad: list[torch.Tensor] = []
        self._dense: list[torch.Tensor] | None = None
        self._first_chunk: tuple[torch.Tensor, torch.Tensor] | None = None

    @classmethod
    def of_stored(cls, batch: TorchBatch, layer: int, end: int, new: int) -> TorchView:
        """The view of an append that has been stored, and that took the layer to `end` columns."""
        view = cls(batch, layer)
        later = batch.layer_lengths[layer] - end
        view.lengths_after = [length - later for length in view.lengths_after]
        view.lengths_before = [length - new for length in view.lengths_after]
        view.counts = [new] * len(view.counts)
        view.past = batch.model_cache.shown_past(layer, end - new)
        view.new = new
        return view

    @property
    def dtype(self) -> torch.dtype:
        return self.batch.dtype

    @property
    def kv_heads(self) -> int:
        return self.spec.kv_heads

    @property
    def device(self) -> torch.device:
        """Where the model computes this layer."""
        return self.batch.other_devices.get(self.layer, self.batch.device)

    def offer_first_chunk(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Keep the view's own tensors until `attend`, if torch is faster with them."""
        batch = self.batch
        if batch.is_latent:
            is_faster = batch.model_cache.fuses_latents and _first_chunk.suits_expansion()
        else:
            is_faster = _first_chunk.suits_torch(batch.model_cache, self.layer, k)
        if is_faster:
            self._first_chunk = k.detach(), v.detach()

    def take_first_chunk(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The tensors that `offer_first_chunk` has kept."""
        first_chunk, self._first_chunk = self._first_chunk, None
        return first_chunk

    def without_backward(self, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        """A result, from which no backward pass reaches those inputs or the view's own."""
        return refuse_backward(out, [*inputs, *self._inputs_with_grad])

    def refuse_backward_to(self, *inputs: torch.Tensor) -> None:
        """Make a backward pass raise if it goes from the view's results to these tensors."""
        self._inputs_with_grad = [x for x in inputs if x.requires_grad]

    def _identity(self) -> tuple[object, ...]:
        return self.batch, self.layer, self.past + self.new, self.lengths_after, self.edit_count

    def shows_same_tokens(self, other: object) -> bool:
        """Whether the two views are interchangeable. `layer.keys` makes a new one at each use."""
        return isinstance(other, TorchView) and self._identity() == other._identity()

    def _check_not_edited(self) -> None:
        if self.edit_count not in (self.batch.edit_count, _DETACHED):
            raise self.stale_error(HOST)

    def detach(self) -> None:
        """Copy the view's tokens, so that it stays readable whatever happens to the batch."""
        if self.edit_count == self.batch.edit_count:
            self.dense("the model keeps its keys and values for an assistant")
            self.edit_count = _DETACHED

    def dense(self, reason: str) -> list[torch.Tensor]:
        """Copies of the keys and of the values, [rows, KV heads, tokens, dim], made only once.

        Args:
            reason: Why attention is not fused, as a clause that can follow "because".
        """
        self._check_not_edited()
        if self._dense is None:
            # Only a cache's first copy is reported, so only that one looks for advice.
            if self.batch.dense_fallbacks == 0 and (name := implementation_that_fuses()):
                reason += f" (with attn_implementation={name!r} it would not)"
            like = torch.empty(0, dtype=self.batch.dtype, device=self.device)
            rows = self.read_rows(self.batch, like, reason)
            sides = zip(*rows, strict=True)
            stacks = [torch.stack([self._padded(row) for row in side]) for side in sides]
            self._dense = [refuse_backward(stack, self._inputs_with_grad) for stack in stacks]
        return self._dense

    def dense_side(self, side: int, reason: str) -> torch.Tensor:
        """The keys or the values of `dense`."""
        return self.dense(reason)[side]

    def _padded(self, row: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, dim] as [heads, columns, dim]."""
        missing = self.past + self.new - len(row)
        heads_first = row.transpose(0, 1)
        return torch.nn.functional.pad(heads_first, (0, 0, missing, 0)) if missing else heads_first

    def attend(
        self,
        q: torch.Tensor,
        mask: torch.Tensor | None,
        causal: bool,
        scale: float | None,
        softcap: float | None = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Fused attention over the view.

        Args:
            q: [rows, query heads, queries, dim].
            mask: Broadcasts to [rows, query heads, queries, tokens].
            causal: Whether to apply torch's causal mask.
            scale, softcap, sink_logits: As for `Batch.attend`.

        Returns:
            [rows, queries, query heads, value dim], or None where only dense tensors give
            torch's result.
        """
        batch = self.batch
        if self.edit_count != batch.edit_count:
            self._check_not_edited()
            return None
        model_cache = batch.model_cache
        rows, heads, queries, _ = q.shape
        tokens = self.past + self.new
        window = self.spec.window
        if not self.is_latest(batch):
            return None
        # torch aligns its causal mask with the first token, and kvx with the last.
        if causal and queries != tokens:
            return None
        if mask is not None:
            # With a shift, a caller's own mask may reach further back than the view.
            columns = max(tokens, mask.shape[-1]) if model_cache.is_shifted else tokens
            mask = mask.expand(rows, heads, queries, columns)

        if queries != self.new:
            are_heads_of_one_token = self.new == 1 and queries > 1 and not causal
            if are_heads_of_one_token and (window or model_cache.needs_query_positions):
                return self._attend_as_one_query(q, mask, scale, softcap, sink_logits)
            # Gemma 4's last layers skip the queries whose logits no one wants. Only their mask
            # tells where such queries are, so kvx cannot place a window of its own.
            is_placed = mask is not None and queries < self.new and not causal
            if window and not is_placed:
                return None
            if model_cache.adds_window and not window and not self._are_latest(queries, mask):
                return None
        if model_cache.padding_conflicts and mask is not None and queries == batch.layer_lengths[0]:
            self._check_no_left_padding(mask)

        positions = None
        if window and queries == self.new:
            positions = self.window_positions(batch, mask)
        elif window:
            positions = self.widest_positions(queries)
        if model_cache.is_shifted:
            positions = self._positions_with_shift(positions, mask, queries)
        out: torch.Tensor
        first_chunk = self._first_chunk and self.take_first_chunk()
        if (
            first_chunk
            and softcap is None
            and sink_logits is None
            and not (causal and mask is not None)
        ):
            out = _first_chunk.attend(q.detach(), *first_chunk, mask, causal, scale)
            self._note_queries(q)
        elif self.layer in batch.other_devices:
            mask_there, sinks_there = (_moved(x, batch.device) for x in (mask, sink_logits))
            q_there = q.to(batch.device)
            out = self._attend_stored(
                q_there, mask_there, sinks_there, positions, causal, scale, softcap
            )
            out = out.to(q.device)
        else:
            out = self._attend_stored(q, mask, sink_logits, positions, causal, scale, softcap)
        if q.requires_grad or self._inputs_with_grad:
            return self.without_backward(out, q)
        return out

    def _are_latest(self, queries: int, mask: torch.Tensor | None) -> bool:
        """With a shift, and fewer queries than new tokens: whether they are the last ones."""
        if not self.batch.model_cache.is_shifted or queries > self.new:
            return False
        if mask is None:
            return queries == 1
        latest = as_bool_mask(mask[:, 0, :, -queries:])
        return bool((latest == torch.ones_like(latest).tril()).all())

    def _positions_with_shift(self, indices: Any, mask: torch.Tensor | None, queries: int) -> Any:
        """A shifted sequence knows the model's own positions, and takes those for indices."""
        own = self.batch.positions
        if indices is not None:
            return np.take_along_axis(own, indices - indices[:, :1], 1)
        # Without positions, a mask that ends before the sinks would pass for a draft tree's.
        return None if mask is None else np.array(own[:, -queries:])

    def _note_queries(self, q: torch.Tensor) -> None:
        batch = self.batch
        if batch.model_cache.stores_models_dtype:
            return
        rows = q[batch.distinct_rows] if batch.shares_sequences else q
        queries = _core.swap_middle_axes(rows.to(batch.device))
        _core.note_queries(batch.distinct._native, self.layer, queries)

    def _attend_stored(
        self,
        q: torch.Tensor,
        mask: torch.Tensor | None,
        sink_logits: torch.Tensor | None,
        positions: Any,
        causal: bool,
        scale: float | None,
        softcap: float | None,
    ) -> torch.Tensor:
        if self.batch.shares_sequences:
            options = {
                "causal": causal,
                "scale": scale,
                "softcap": softcap,
                "sink_logits": sink_logits,
            }
            with self.batch.in_torch_stream():
                return self._attend_row_by_row(q, mask, positions, options)
        if self.batch.paddings and mask is not None:
            mask = mask[..., -max(self.lengths_after) :]  # All rows may be padded.
        with self.batch.in_torch_stream():
            result = self.batch.distinct.attend(
                self.layer,
                _core.swap_middle_axes(q),
                mask=mask,
                positions=positions,
                causal=causal,
                scale=scale,
                softcap=softcap,
                sink_logits=sink_logits,
            )
        out: torch.Tensor = converter(q)(result)
        return out

    def _attend_as_one_query(
        self,
        q: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
        softcap: float | None,
        sink_logits: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """For a model that passes the query heads of each KV head as if they were queries."""
        rows, kv_heads, heads_per_kv_head, dim = q.shape
        if mask is not None:
            mask = mask.reshape(rows, -1, 1, mask.shape[-1])
        out = self.attend(q.reshape(rows, -1, 1, dim), mask, False, scale, softcap, sink_logits)
        if out is None:
            return None
        return out.view(rows, kv_heads, heads_per_kv_head, -1).transpose(1, 2)

    def _attend_row_by_row(
        self, q: torch.Tensor, mask: torch.Tensor | None, positions: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        """A row with its neighbour's sequence, queries and mask gets its neighbour's result."""
        inputs = {"q": q.transpose(1, 2)}
        results: list[torch.Tensor] = []
        for row in range(len(q)):
            if self.batch.shares_with_previous(row) and equals_previous_row(row, q, mask):
                results.append(results[-1])
            else:
                arguments = self.row_arguments(row, inputs, mask, positions)
                sequence = self.batch.sequences[row]
                results.append(sequence.attend(self.layer, **arguments, **options))
        return torch.stack(results)

    def _shows_at_or_below(self, mask: torch.Tensor | None, diagonal: int) -> bool:
        if mask is None:
            # Every query may see column 0, which the diagonal reaches first for the last query.
            last_query = self.new - 1
            return last_query + diagonal >= 0
        if mask.stride(1) == 0:  # All heads have one mask.
            mask = mask[:, :1]
        return bool(as_bool_mask(mask).tril(diagonal).any())

    def _check_no_left_padding(self, mask: torch.Tensor) -> None:
        """In the first forward pass, a row is padded if its first token is hidden from itself."""
        if not as_bool_mask(mask[:, 0, 0, 0]).all():
            self.batch.reset()
            raise self.batch.model_cache.left_padding_error()
