"""The cache layers that transformers sees."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from transformers import cache_utils

from .._adapter.view import KEYS, VALUES
from .._tracing import is_tracing
from ._batch import TorchBatch
from ._models import running_model
from ._placeholder import make_placeholders
from ._reshape import store_tokens
from ._view import TorchView


class Layer(cache_utils.CacheLayerMixin):  # type: ignore[no-untyped-call]
    """One attention layer. kvx edits all layers at once, so edits are methods of the cache.

    Args:
        batch: The sequences, which all layers of the cache share.
        index: The layer's index among those that kvx holds.
    """

    is_croppable = True
    is_compileable = False
    # transformers' `Cache.is_initialized` asks only the layers that say this.
    supports_early_init = True

    def __init__(self, batch: TorchBatch, index: int) -> None:
        self._batch = batch
        self._index = index
        self.sliding_window = batch.model_cache.layout.layers[index].window
        self.is_sliding = self.sliding_window is not None

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        """Whether the layer holds tokens. Some models tell a prefill from a later turn by this."""
        return self.get_seq_length() > 0

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as kvx allocates when tokens arrive."""

    def _stored(self, side: int) -> torch.Tensor | None:
        if not self._batch.is_started:
            return None
        if not is_tracing():
            return make_placeholders(TorchView(self._batch, self._index))[side]
        if self._needs_eager_code():
            return self._outside_graph(self._stored, side)  # type: ignore[no-any-return]
        from . import _graph

        return make_placeholders(_graph.stored(self._batch, self._index))[side]

    def _needs_eager_code(self) -> bool:
        """A shift reads positions from the running model, and latent attention its weights."""
        return self._batch.model_cache.is_shifted or self._batch.is_latent

    @staticmethod
    @torch.compiler.disable(reason="kvx's cache has shift=True, or holds latent attention")  # type: ignore[untyped-decorator,no-untyped-call]
    def _outside_graph(method: Any, *arguments: Any) -> Any:
        if is_tracing():
            raise RuntimeError("torch.export cannot record shift=True, nor latent attention.")
        return method(*arguments)

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        """The keys, [rows, KV heads, tokens, dim], read-only. None before the first tokens."""
        return self._stored(KEYS)

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        """The values, [rows, KV heads, tokens, dim], read-only. None before the first tokens."""
        return self._stored(VALUES)

    @property
    def record_past(self) -> bool:
        """Whether sliding layers keep all that a `crop` needs. It is one setting for all layers."""
        return self._batch.has_checkpoint

    @record_past.setter
    def record_past(self, enabled: bool) -> None:
        if enabled != self._batch.has_checkpoint:
            self._batch.set_checkpoint(enabled)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Turn `record_past` on. transformers does so before speculative decoding."""
        self.record_past = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store new tokens.

        Args:
            key_states: [rows, KV heads, new tokens, head dim].
            value_states: [rows, KV heads, new tokens, value dim].
            *args, **kwargs: Ignored.

        Returns:
            The keys and the values that the new tokens may attend to,
            [rows, KV heads, earlier + new tokens, dim]. They are read-only placeholders, which
            SDPA turns into a kvx call and which any other use copies.

        Raises:
            ValueError: The cache holds another number of rows, the tensors have other shapes than
                before, or the forward pass before this one was interrupted.
            TypeError: The dtype is not float32, float16 or bfloat16.
            kvx.CacheFullError: The tokens do not fit within `memory_limit`.
        """
        batch = self._batch
        if is_tracing():
            return self._traced_update(key_states, value_states)
        store_tokens(batch, self._index, key_states, value_states)
        new = key_states.shape[2]
        view = TorchView.of_stored(batch, self._index, batch.layer_lengths[self._index], new)
        if key_states.requires_grad or value_states.requires_grad:
            view.refuse_backward_to(key_states, value_states)
        if new > 1 and view.past == 0:
            view.offer_first_chunk(key_states, value_states)
        if new > 1 and batch.has_checkpoint:  # The tokens may be drafts.
            batch.kept_views[self._index] = view
        return make_placeholders(view)

    def _traced_update(self, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._needs_eager_code():
            return self._outside_graph(self.update, k, v)  # type: ignore[no-any-return]
        from . import _graph

        return make_placeholders(_graph.update(self._batch, self._index, k, v))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Say which tokens the next `update` will return, for the model's mask.

        Args:
            query_length: The number of new tokens.

        Returns:
            The number of tokens, and the position of the first.
        """
        length = self.get_seq_length()
        past = self._batch.model_cache.shown_past(self._index, length)
        return past + query_length, length - past

    def get_seq_length(self) -> int:
        """Return the tokens in each row, with padding and with those that a window has freed."""
        if is_tracing():
            from . import _graph

            return _graph.length(self._batch, self._index)
        return self._batch.layer_lengths[self._index]

    def get_max_length(self) -> int:
        """Return the model's sliding window in this layer, or -1 if it has none."""
        return self.sliding_window or -1

    def __deepcopy__(self, memo: dict[int, Any]) -> Layer:
        """A copy of the whole cache has copied the batch by now. A model may copy single layers."""
        if id(self._batch) not in memo and (model := running_model()) is not None:
            raise ValueError(
                f"{type(model).__name__} copies single layers of its cache, but a kvx cache "
                "changes all its layers at once. Leave out cache=."
            )
        duplicate = copy.copy(self)
        memo[id(self)] = duplicate
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def _refuse_edit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise RuntimeError, as only the whole cache can be edited."""
        raise RuntimeError("A kvx cache changes all its layers at once: call this on the cache.")

    crop = _refuse_edit
    reset = _refuse_edit
    reorder_cache = _refuse_edit
    batch_repeat_interleave = _refuse_edit
    batch_select_indices = _refuse_edit


class HybridLayer(Layer, cache_utils.LinearAttentionLayer):  # type: ignore[no-untyped-call]
    """Attention in kvx beside a recurrent state, which transformers keeps.

    Args:
        batch, index: As for `Layer`.
        number_of_states: How many recurrent states the layer has.
    """

    def __init__(self, batch: TorchBatch, index: int, number_of_states: int) -> None:
        Layer.__init__(self, batch, index)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    # Early initialization would take keys and values for recurrent states.
    supports_early_init = False
    lazy_initialization = cache_utils.LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]
    activate_past_recording = cache_utils.LinearAttentionLayer.activate_past_recording  # type: ignore[assignment]
