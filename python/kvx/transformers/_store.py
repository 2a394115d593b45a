"""The kvx cache and the batch of sequences that all the layers of one adapter share."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple

import torch

from .. import _core
from .._cache import Cache
from .._frameworks import dtype_name
from .._sequence import Batch, Sequence


class Geometry(NamedTuple):
    kv_heads: int
    head_dim: int
    value_dim: int


class Store:
    """Layers are counted among those that store. Tensors are [batch, heads, tokens, dim]."""

    batch: Batch
    dtype: torch.dtype

    def __init__(self, geometry: list[Geometry], options: dict[str, Any]) -> None:
        self.geometry = geometry
        self.options = options
        # This one checks the options now. The first tensors tell what the real one needs.
        self.cache = self._make_cache("float16")
        self.started = False
        self.lengths = [0] * len(geometry)
        self.edits = 0  # a handle from before an edit no longer stands for what it did
        self.dense_fallbacks = 0
        self._set_sequences([])

    def _make_cache(self, format: str) -> Cache:
        heads, key_dims, value_dims = zip(*self.geometry, strict=True)
        options: dict[str, Any] = {"format": format, "value_dim": value_dims, **self.options}
        return Cache(len(heads), heads, key_dims, **options)

    def _set_sequences(self, sequences: list[Sequence]) -> None:
        self.batch = self.cache.batch(sequences)
        self.rows = len(sequences)
        self.edits += 1

    def _start(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        seen = Geometry(k.shape[1], k.shape[3], v.shape[3])
        if seen != self.geometry[layer]:  # as for multi-query and latent attention
            self.geometry = [seen] * len(self.geometry)
        if k.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(
                f"update: the model computes in {k.dtype}, but kvx takes float32, float16 or "
                "bfloat16. Load the model with one of those."
            )
        self.cache = self._make_cache(dtype_name(k.dtype))
        self._set_sequences([self.cache.sequence() for _ in range(len(k))])
        self.dtype = k.dtype

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        rows, _, tokens, _ = k.shape
        if not self.started or rows != self.rows:
            if any(self.lengths):
                raise ValueError(
                    f"update: the cache holds {self.rows} sequences but the model passed {rows}. "
                    "Before beam search or num_return_sequences on a filled cache, call "
                    "cache.batch_repeat_interleave(n); for other prompts, use a new cache."
                )
            self._start(layer, k, v)
        if layer == 0 and self.lengths[0] != self.lengths[-1]:
            raise ValueError(
                f"update: an interrupted forward pass left {self.lengths[0]} tokens in the first "
                f"layer and {self.lengths[-1]} in the last. Call cache.crop(0) to drop that step."
            )
        self.batch.append(layer, _core.swap_middle_axes(k), _core.swap_middle_axes(v))
        self.lengths[layer] += tokens
        self.started = True

    def read(self, layer: int, length: int, reason: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Dense keys and values, for an operation that kvx cannot fuse."""
        self.dense_fallbacks += 1
        if self.dense_fallbacks == 1:
            warnings.warn(
                f"kvx copies the cache into dense tensors, because {reason}. The results are "
                "right, but slower than fused attention, which needs attn_implementation='sdpa'.",
                RuntimeWarning,
                stacklevel=2,
            )
        like = torch.empty(0, dtype=self.dtype)
        pairs = [sequence.read(layer, 0, length, like=like) for sequence in self.batch]
        keys, values = (
            torch.stack([x.transpose(0, 1) for x in side]) for side in zip(*pairs, strict=True)
        )
        return keys, values

    def crop(self, removed: int) -> None:
        """Also drops an unfinished step."""
        held = min(map(len, self.batch), default=0)
        length = max(held - removed, 0)
        if removed == 0 and all(own == length for own in self.lengths):
            return
        for sequence in self.batch:
            sequence.truncate(length)
        self.lengths = [length] * len(self.lengths)
        self.edits += 1

    def select(self, rows: list[int]) -> None:
        if len(rows) == self.rows:
            self.batch.reorder(rows)
            self.edits += 1
        else:
            self._set_sequences([self.batch[row].fork() for row in rows])

    def reset(self) -> None:
        self._set_sequences([])
        self.started = False
        self.lengths = [0] * len(self.lengths)

    def __deepcopy__(self, _: object) -> Store:
        """The copy forks the sequences, so the two share their blocks and their memory limit."""
        twin = copy.copy(self)
        twin.lengths = list(self.lengths)
        twin._set_sequences([sequence.fork() for sequence in self.batch])
        return twin
