"""The rows of a transformers model's batch. Tensors are [rows, heads, tokens, dim]."""

from __future__ import annotations

import copy
import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from .. import _core
from .._adapter.batch import ModelBatch
from .._adapter.calls import ModelCall
from .._adapter.layout import ModelLayout
from .._adapter.model_cache import ModelCache
from .._adapter.origin import Origin
from .._adapter.shift import find_ropes
from .._frameworks import dtype_name, torch_converter
from .._rope import Rope
from .._sequence import Sequence
from .._tracing import graph_input
from ..metal import no_wait
from ._calls import code_of_plain_forward, forward_arguments, read_call, read_encoder_states
from ._encoder import EncoderSample, follow_encoder
from ._graph_inputs import current_inputs
from ._host import HOST
from ._offsets import offset_of
from ._shift import probe_keys
from ._steps import StepLog

# The first call connects the bindings to torch, after which they take its tensors directly.
torch_converter()

_SUPPORTED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_NO_CHANGE = nullcontext()


def equals_previous_row(row: int, *tensors: torch.Tensor | None) -> bool:
    """Whether, in each tensor that is given, a row equals the row before it."""
    return all(x is None or torch.equal(x[row], x[row - 1]) for x in tensors)


class TorchBatch(ModelBatch):
    """A batch that is edited in place. Unless a pool has joined its rows, it stores left padding.

    A config tells neither the dtype nor the device. So a batch begins with no rows, and with a
    `ModelCache` that only serves to check the options. The first tensors decide on the real one.

    Attributes:
        layer_lengths: The tokens that every row has in each layer, with its padding. A decode step
            needs them too often to ask the sequences.
        paddings: For each row, the padding that is not stored. It is empty if there is none.
        keeps_cache: Whether the `ModelCache` is a pool's, and so must not be replaced.
        position_offset: The one that the batch's images have made. See `_offsets`.
        positions: With a shift, where the latest pass has put its tokens: [rows, tokens].
        is_latent: Whether the model stores latents, from which it expands its keys and values.
        device: That of the first layer's tensors. The cache is there, unless the user placed it.
        other_devices: Those of the layers that compute elsewhere, in a model that is spread out.
        encoder_sample: For an encoder-decoder's own tokens, the input that they were made for.
    """

    dtype: torch.dtype
    device: torch.device
    paddings: list[int]
    positions: npt.NDArray[np.int64]
    _origins: list[Origin]
    encoder_sample: EncoderSample | None = None
    position_offset: torch.Tensor | None = None
    keeps_cache = False
    is_latent = False
    graph_inputs = graph_input(current_inputs)

    def __init__(self, model_cache: ModelCache) -> None:
        self._step_log = StepLog()
        self.other_devices: dict[int, torch.device] = {}
        super().__init__(model_cache, [])
        # Each layer's latest view with drafts in it, for as long as something else refers to it.
        self.kept_views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.reset()

    def adopt(self, sequence: Sequence, dtype: torch.dtype, device: torch.device) -> None:
        """Go on from a sequence that was matched or loaded."""
        self.replace_sequences([sequence])
        self.dtype = dtype
        self.device = device
        self.is_started = len(sequence) > 0
        self._set_length(len(sequence))

    def adopt_rows(self, sequences: list[Sequence], columns: int) -> None:
        """After `adopt`: go on from these, as if each were padded on the left to one length."""
        self.replace_sequences(sequences)
        self.is_started = True
        self._set_length(columns)
        paddings = [columns - len(sequence) for sequence in sequences]
        self.paddings = paddings if any(paddings) else []

    @property
    def shares_cache(self) -> bool:
        """Whether other requests use the same `ModelCache`."""
        return self.keeps_cache or self.prefix_scope is not None

    @property
    def is_plain(self) -> bool:
        """Whether each row is one whole sequence of `distinct`, and all layers are in one place."""
        return self.is_started and not (
            self.shares_sequences or self.paddings or self.other_devices
        )

    def reset(self) -> None:
        """Drop all rows."""
        self.paddings = []
        self.replace_sequences([])
        self.is_started = False
        self._set_length(0)

    def move_to(self, model_cache: ModelCache, sequences: list[Sequence]) -> None:
        """Go on in another cache, whose sequences hold the same tokens. Views stay valid."""
        self.model_cache = model_cache
        self._set_sequences(sequences)
        self.renew_checkpoint()

    def _set_length(self, length: int) -> None:
        self.layer_lengths = [length] * self.model_cache.cache.layers

    def lengths(self, layer: int) -> list[int]:
        if self.paddings:
            return [self.layer_lengths[layer] - padding for padding in self.paddings]
        return [self.layer_lengths[layer]] * len(self.sequences)

    def columns(self, layer: int) -> int:
        return self.layer_lengths[layer]

    def shown_past(self, layer: int) -> int:
        # A mask with a column for every token would grow without end.
        return self.model_cache.shown_past(layer, self.layer_lengths[layer])

    def select_rows(self, rows: list[int]) -> None:
        super().select_rows(rows)
        if self.paddings:
            self.paddings = [self.paddings[row] for row in rows]

    def _start(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        if k.dtype not in _SUPPORTED_DTYPES:
            raise TypeError(
                f"update: the model computes in {k.dtype}, but kvx takes float32, float16 or "
                "bfloat16. Load the model with one of those."
            )
        if not self.shares_cache:
            self.model_cache = self._cache_for_tensors(layer, k, v)
        self.dtype = k.dtype
        self.device = k.device
        self.replace_sequences([self.model_cache.cache.sequence()] * len(k))

    def _cache_for_tensors(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> ModelCache:
        layout = self.model_cache.layout
        layers = layout.layers
        shape = {"kv_heads": k.shape[1], "head_dim": k.shape[3], "value_dim": v.shape[3]}
        if layers[layer]._replace(**shape) != layers[layer]:
            # The config has its shapes under other names. All layers are taken to be like this one.
            layers = tuple(spec._replace(**shape) for spec in layers)
        layout = replace(layout, layers=layers, dtype=dtype_name(k.dtype), device=str(k.device))
        options = self.model_cache.options
        if self.model_cache.is_shifted:
            options = options | {"shift": self._ropes_of_running_model(layout)}
        return ModelCache(HOST, layout, options)

    def _ropes_of_running_model(self, layout: ModelLayout) -> list[Rope | None]:
        arguments = forward_arguments(self)
        if arguments is None:
            raise ValueError(
                "update: shift learns RoPE from the model, but none is running. Pass the cache to "
                "a model, or use kvx.Cache(shift=kvx.Rope(...))."
            )
        return find_ropes("Cache", layout, probe_keys("Cache", arguments["self"], layout))

    def _follow_positions(self, rows: int, new: int) -> None:
        is_shifted = self.model_cache.is_shifted
        if not is_shifted and new == 1:  # The warning is not worth a wait for a GPU in each step.
            super()._follow_positions(rows, new)
            return
        arguments = forward_arguments(self) or {}
        given = arguments.get("position_ids")
        if isinstance(given, torch.Tensor) and given.shape[-1] == new:
            own = given[-1] if given.ndim == 3 else given
            positions = np.broadcast_to(own.long().cpu().numpy(), (rows, new))
        else:
            positions = np.broadcast_to(np.arange(new) + self.layer_lengths[0], (rows, new))
        if not is_shifted:
            self._warn_of_far_sinks(positions.max(initial=0))
            return
        self._check_nothing_is_hidden(arguments.get("attention_mask"))
        if self.shares_sequences:
            self.split_rows(lambda row: np.array_equal(positions[row], positions[row - 1]))
        for row in self.distinct_rows:
            self.sequences[row]._native.place_next_tokens(positions[row].tolist())
        self.positions = positions

    def _check_nothing_is_hidden(self, mask: Any) -> None:
        """The masks that the model makes of this one will not reach as far as the sinks."""
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            return
        if (mask == 0).sum(1).tolist() != (self.paddings or [0] * len(mask)):
            raise ValueError(
                "shift: the attention mask hides tokens, such as padding. Leave them out, use a "
                "Pool for a batch with left padding, or pass shift=False."
            )

    @property
    def origins(self) -> list[Origin]:
        self._origins = self._step_log.merged_into(self._origins)
        return self._origins

    @origins.setter
    def origins(self, origins: list[Origin]) -> None:
        self._origins = origins

    def _record_pass(self, rows: int, new: int) -> None:
        log = self._step_log
        start = self.layer_lengths[0]
        is_step = new == 1 and start > 0 and log.forward_code is not None
        if is_step:
            if not log.continues_at(start):
                self._origins = log.merged_into(self._origins)
            if log.add(rows, start):
                return
        super()._record_pass(rows, new)

    def _read_call(self, rows: int, start: int, new: int) -> ModelCall | None:
        call = read_call(self, rows, start, new, may_publish=self.prefix_scope is not None)
        if call is not None and (start == 0 or self.encoder_sample is not None):
            states = read_encoder_states(self)
            self.encoder_sample = follow_encoder(self.encoder_sample, states, held=start)
        if call is not None and new > 1:
            self.position_offset = offset_of(call.model)
        self._step_log.forward_code = None
        if call is not None and not self.origins[0].is_bound and self.encoder_sample is None:
            self._step_log.forward_code = code_of_plain_forward(call.model)
        return call

    def in_torch_stream(self) -> AbstractContextManager[None]:
        """Makes steps on Apple's GPU join torch's stream. On CUDA they do so unasked."""
        return no_wait() if self.device.type == "mps" else _NO_CHANGE

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor, count: int) -> None:
        """Store `count` tokens for each row in one layer, after `prepare_append`."""
        if k.device != self.device:
            self.other_devices[layer] = k.device
            k, v = k.to(self.device), v.to(self.device)
        elif self.other_devices:
            self.other_devices.pop(layer, None)
        if self.shares_sequences:
            self.split_rows(lambda row: equals_previous_row(row, k, v))
            if self.shares_sequences:
                k = k[self.distinct_rows]
                v = v[self.distinct_rows]
        tokens = _core.swap_middle_axes(k), _core.swap_middle_axes(v)
        with self.in_torch_stream():
            self.with_room(self.distinct.append, layer, *tokens)
        self.layer_lengths[layer] += count
        self.is_started = True

    def crop(self, count: int) -> None:
        """`drop_last_tokens`, but views stay valid if there is nothing to drop."""
        # Gemma 4's assistant reads the model's keys and values after its drafts have been cropped.
        while self.kept_views:
            self.kept_views.popitem()[1].detach()
        if count or self.has_unfinished_step():
            if self.paddings and count > min(map(len, self.distinct)):
                raise ValueError(f"crop: {count} tokens reach into a row's padding. Call reset().")
            self.drop_last_tokens(count)
            padding = max(self.paddings, default=0)
            self._set_length(padding + min(map(len, self.distinct), default=0))
        self.renew_checkpoint()

    def __deepcopy__(self, memo: object) -> TorchBatch:
        """The copy forks the sequences, so the two share their blocks and their memory limit."""
        duplicate = copy.copy(self)
        duplicate.origins = self.origins
        duplicate._step_log = StepLog()
        duplicate.kept_views = weakref.WeakValueDictionary()
        duplicate.other_devices = dict(self.other_devices)
        duplicate.layer_lengths = list(self.layer_lengths)
        duplicate._set_sequences(self.fork_rows(range(len(self.sequences))))
        return duplicate
