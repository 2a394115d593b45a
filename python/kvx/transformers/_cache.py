"""kvx.transformers.Cache."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from transformers import PreTrainedConfig, cache_utils

from .._adapter.model_cache import ModelCache, Options
from .._cache import Stats
from .._options import optional_flag
from ._batch import TorchBatch
from ._config import HYBRID_KINDS, DecoderLayers
from ._generation import Generation, usable_length
from ._host import HOST
from ._latent import prepare_latent_attention
from ._layers import HybridLayer, Layer
from ._models import why_no_cache
from ._rescaling import answer_truth_test
from ._shift import with_stand_in_ropes


def _provisional_cache(config: Any, decoder: DecoderLayers, options: Options) -> ModelCache:
    """A cache that checks the options at once. The model's first tensors decide on the real one."""
    device = "cuda" if options.get("spill_to_host") else "cpu"
    layout = decoder.layout("float16", device)
    if optional_flag("shift", options.get("shift")):
        options = with_stand_in_ropes(config, layout, options)
    return ModelCache(HOST, layout, options)


class Cache(cache_utils.Cache):
    """A transformers cache whose keys and values kvx holds.

    Pass it as `cache=` to a model's `generate` or `forward`. `copy.deepcopy` gives a cache that
    shares its blocks until one of the two writes. For an encoder-decoder, the result is also a
    `transformers.EncoderDecoderCache`.

    Args:
        config: The model's config, `model.config`.
        **options: Those of `kvx.Cache`. The format and the device are by default the model's.
            With `shift=True`, the sinks stand just before the window, for texts of any length.

    Raises:
        TypeError: `config` is not a transformers config, or an option is unknown or of a wrong
            type.
        ValueError: An option has a wrong value, the model has no attention layers, its positions
            cannot be shifted, or it has sliding windows and gets `window` without `shift`.

    Example:
        cache = kvx.transformers.Cache(model.config, format="int8")
        tokens = model.generate(**inputs, cache=cache)
    """

    _was_given_to_generate = False

    def __new__(cls, config: Any = None, **options: Any) -> Cache:
        if cls is Cache and getattr(config, "is_encoder_decoder", False):
            return super().__new__(EncoderDecoderCache)
        return super().__new__(cls)

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"Cache: config is of type {type(config).__name__}. Pass model.config.")
        decoder = DecoderLayers.of(config)
        self._build(decoder, _provisional_cache(config, decoder, options))
        if reason := why_no_cache(config):
            message = f"kvx will not be used, as {config.model_type} {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @classmethod
    def _over(cls, decoder: DecoderLayers, model_cache: ModelCache) -> Cache:
        """An empty cache over a `ModelCache` that exists already."""
        cache = object.__new__(cls)
        cache._build(decoder, model_cache)
        return cache

    def _build(self, decoder: DecoderLayers, model_cache: ModelCache) -> None:
        self._batch = TorchBatch(model_cache)
        self._batch.is_latent = prepare_latent_attention(decoder.config)
        specs = model_cache.layout.layers
        kvx_indices = {spec.model_index: index for index, spec in enumerate(specs)}
        layers: list[Any] = []
        for model_index, kind in enumerate(decoder.kinds):
            arguments = decoder.arguments[model_index]
            index = kvx_indices.get(model_index)
            if index is None:
                layers.append(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](**arguments))
            elif kind in HYBRID_KINDS:
                layers.append(HybridLayer(self._batch, index, arguments["number_of_states"]))
            else:
                layers.append(Layer(self._batch, index))
        cache_utils.Cache.__init__(self, layers=layers)

    def _call_on_other_states(self, method: str, *arguments: Any) -> None:
        """Call a layer's method for every state that transformers keeps."""
        for layer in self.layers:
            if isinstance(layer, HybridLayer):
                getattr(cache_utils.LinearAttentionLayer, method)(layer, *arguments)
            elif not isinstance(layer, Layer):
                getattr(layer, method)(*arguments)

    @property
    def max_cache_len(self) -> int:
        """Always -1, as the cache has no fixed length. PEFT's prefix tuning asks for it."""
        return -1

    @property
    def _is_user_defined(self) -> bool:
        """`generate` sets this on the cache that it is given, just before it runs the model."""
        return self._was_given_to_generate

    @_is_user_defined.setter
    def _is_user_defined(self, value: bool) -> None:
        self._was_given_to_generate = value
        generation = Generation.running()
        if generation is not None:
            generation.prepare()
            self._fit_to(generation)

    def _fit_to(self, generation: Generation) -> None:
        """Drop the tokens that `generate` would wrongly take for the first ones of its prompt."""
        batch = self._batch
        held = batch.layer_lengths[0]
        if held == 0 or batch.is_pooled or batch.was_interrupted():
            return
        usable = usable_length(batch, generation, held)
        if usable == held:
            return
        # Neither a recurrent state nor a window that has freed its tokens can go back.
        if usable > 0 and not batch.model_cache.layout.other_states:
            with suppress(ValueError):
                self.crop(usable - held)
                return
        self.reset()
        generation.renew_positions()

    @property
    def dense_fallbacks(self) -> int:
        """How often a layer was copied into dense tensors because kvx could not fuse its use."""
        return self._batch.dense_fallbacks

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 before the first tokens."""
        if not self._batch.is_started:
            return -1
        return len(self._batch.sequences)

    def stats(self) -> Stats:
        """Report the memory in use.

        Returns:
            The figures for all layers. They include the caches that share memory with this one:
            its deep copies, and others from `match` with the same model and options.
        """
        return self._batch.model_cache.cache.stats()

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last tokens of every row, and those of an interrupted forward pass.

        Args:
            tokens_to_remove: 0 or negative. `crop(-3)` removes the last 3 tokens.

        Raises:
            ValueError: The count is positive, a window has freed tokens that the shorter rows
                would need, or a model with recurrent layers was interrupted.
        """
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop: the count is {tokens_to_remove} but must be 0 or negative: "
                "crop(-3) removes the last 3 tokens."
            )
        if self._batch.model_cache.layout.other_states and self._batch.was_interrupted():
            raise ValueError(
                "crop: a forward pass was interrupted, and this model's other layers cannot take "
                "back a part of one. Call cache.reset()."
            )
        self._call_on_other_states("crop", tokens_to_remove)
        self._batch.crop(-int(tokens_to_remove))

    def reset(self) -> None:
        """Remove all tokens. The next forward pass may have any number of rows."""
        self._call_on_other_states("reset")
        self._batch.reset()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Keep some rows, in a new order. No keys or values are copied.

        Args:
            indices: [new rows], where row i gets what row `indices[i]` held. Rows may repeat.
                A boolean mask of [rows] works too. An empty cache ignores the call.

        Raises:
            IndexError: An index is out of range.
            ValueError: The last forward pass was interrupted.
        """
        if not self._batch.is_started:
            return
        rows = torch.arange(self.batch_size)[torch.as_tensor(indices, device="cpu")]
        self._batch.select_rows(rows.tolist())
        self._call_on_other_states("reorder_cache", rows)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """Reorder the rows for beam search. It is `batch_select_indices` under another name.

        Args:
            beam_idx: [rows], where row i gets what row `beam_idx[i]` held.

        Raises:
            IndexError: An index is out of range.
            ValueError: The last forward pass was interrupted.
        """
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeat each row, as before beam search on a filled cache. The repeats share blocks.

        Args:
            repeats: How many neighbouring rows each row becomes.

        Raises:
            ValueError: The last forward pass was interrupted.
        """
        rows = torch.arange(max(self.batch_size, 0))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def __bool__(self) -> bool:
        """True, except to a model that would throw an empty cache away for being true."""
        return answer_truth_test(sys._getframe(1), self)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Yield each layer's keys and values, and None where DynamicCache has its window."""
        for layer in self.layers:
            yield getattr(layer, "keys", None), getattr(layer, "values", None), None

    def __repr__(self) -> str:
        return f"<kvx.transformers.Cache: {self.get_seq_length()} tokens>"


class _CrossAttentionCache(Cache):
    """T5Gemma calls this class for a cache without windows. The one that it has is such a cache."""

    def __init__(self, config: PreTrainedConfig, offloading: bool = False) -> None:
        """Make a stand-in with no layers, which `EncoderDecoderCache` does not take."""


class EncoderDecoderCache(cache_utils.EncoderDecoderCache, Cache):
    """What `Cache` gives for an encoder-decoder: one kvx cache for each kind of attention.

    It takes the arguments of `Cache`. `memory_limit` holds for each of the two parts.
    """

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        decoder = DecoderLayers.of(config)
        self_attention = Cache._over(decoder, _provisional_cache(config, decoder, options))

        # Cross-attention sees all of the encoder's tokens.
        cross_layers = decoder.for_cross_attention()
        cross_options = options | {"window": None, "sink_tokens": 0, "sparse": None}
        cross_cache = _provisional_cache(config, cross_layers, cross_options)
        cross_attention = _CrossAttentionCache._over(cross_layers, cross_cache)

        self._parts = (self_attention, cross_attention)
        super().__init__(self_attention, cross_attention)

    def _fit_to(self, generation: Generation) -> None:
        """The encoder's keys and values go when all of the decoder's do."""
        self_attention, cross_attention = self._parts
        self_attention._fit_to(generation)
        if self_attention.get_seq_length() == 0 and cross_attention.get_seq_length() > 0:
            self.reset()  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        is_stand_in = isinstance(value, _CrossAttentionCache) and not hasattr(value, "layers")
        if not is_stand_in:
            super().__setattr__(name, value)

    def check_dynamic_cache(self, method: str) -> None:
        """Allow every method, as both parts can do all that a DynamicCache can."""

    @property
    def dense_fallbacks(self) -> int:
        """How often a layer of either part was copied into dense tensors."""
        return sum(part.dense_fallbacks for part in self._parts)

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 before the first tokens."""
        return self._parts[0].batch_size

    def stats(self) -> Stats:
        """Report the memory in use.

        Returns:
            The sums of the two parts' figures. `available_tokens` is that of the decoder's own.
        """
        own, cross = (asdict(part.stats()) for part in self._parts)
        available = own.pop("available_tokens")
        return Stats(**{name: own[name] + cross[name] for name in own}, available_tokens=available)
