"""The Cache and the cache layers that transformers sees."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig, cache_utils

from .._cache import Stats
from ._handle import KEYS, VALUES, Moment
from ._store import Geometry, Store

_STORED_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


class Layer(cache_utils.CacheLayerMixin):
    """One attention layer. Edits concern all layers at once, so they are the cache's to make."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Store, index: int) -> None:
        self._store = store
        self._index = index

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self._store.started

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        return Moment(self._store, self._index).handles()[KEYS] if self._store.started else None

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return Moment(self._store, self._index).handles()[VALUES] if self._store.started else None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._store.append(self._index, key_states, value_states)
        return Moment(self._store, self._index).handles()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        return self._store.lengths[self._index]

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A kvx cache changes all its layers at once: call this on the cache.")

    lazy_initialization = crop = reset = reorder_cache = _refuse
    batch_repeat_interleave = batch_select_indices = _refuse


def _geometry(config: Any) -> Geometry:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return Geometry(kv_heads, dim, getattr(config, "v_head_dim", None) or dim)


class Cache(cache_utils.Cache):
    """Pass it as `cache=` to a model's `generate` or `forward`.

    The options are those of `kvx.Cache`. The default format is the dtype that the model runs in.
    """

    def __init__(self, config: PreTrainedConfig, **options: Any) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"Cache: config is of type {type(config).__name__}. Pass model.config.")
        if config.is_encoder_decoder:
            raise ValueError(f"Cache: {config.model_type} is an encoder-decoder. Use DynamicCache.")
        decoder = config.get_text_config(decoder=True)
        types, _ = cache_utils.get_layer_types_and_kwargs(decoder)
        if others := set(types) - set(_STORED_TYPES):
            raise ValueError(f"Cache: kvx cannot hold {min(others)} layers. Use DynamicCache.")
        if options.get("format", "") is None:
            del options["format"]
        self._store = Store([_geometry(layer) for layer in decoder.per_layer_config], options)
        super().__init__(layers=[Layer(self._store, index) for index in range(len(types))])

    @property
    def dense_fallbacks(self) -> int:
        """How often a layer was copied into dense tensors because kvx could not fuse its use."""
        return self._store.dense_fallbacks

    @property
    def batch_size(self) -> int:
        return self._store.rows if self._store.started else -1

    def stats(self) -> Stats:
        """The memory of this cache and of its deep copies, which share blocks with it."""
        return self._store.cache.stats()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop: the count is {tokens_to_remove} but must be 0 or negative: "
                "crop(-3) removes the last 3 tokens."
            )
        self._store.crop(-int(tokens_to_remove))

    def reset(self) -> None:
        self._store.reset()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._store.started:
            self._store.select(torch.arange(self._store.rows)[indices].tolist())

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._store.rows).repeat_interleave(repeats))

    def __iter__(self) -> Iterator[tuple[torch.Tensor | None, torch.Tensor | None, None]]:
        return ((layer.keys, layer.values, None) for layer in self.layers)

    def __repr__(self) -> str:
        return f"<kvx.transformers.Cache: {self._store.rows} x {self.get_seq_length()} tokens>"
