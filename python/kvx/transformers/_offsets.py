"""The position offset of Qwen2-VL and its kin.

An image takes fewer positions than tokens. Such a model keeps the difference from its latest prompt
on itself, and adds it for any filled cache. So kvx keeps it with the tokens that it belongs to.
"""

from __future__ import annotations

import hashlib
import weakref
from collections import OrderedDict
from typing import Any

import torch

from .._adapter.fed_ids import Ids
from .._adapter.model_cache import ModelCache
from .._arguments import Salt, salt_bytes
from ._inputs import placeholder_columns

_MAX_REMEMBERED = 1 << 14
_published: weakref.WeakKeyDictionary[ModelCache, OrderedDict[bytes, torch.Tensor]]
_published = weakref.WeakKeyDictionary()


def offset_of(model: Any) -> torch.Tensor | None:
    """The model's present offset, [1, 1], if it has one for a single prompt."""
    offset = getattr(model.base_model, "rope_deltas", None)
    return offset if isinstance(offset, torch.Tensor) and offset.numel() == 1 else None


def _key(model: Any, ids: Ids, salt: Salt) -> bytes | None:
    """An offset's name: the ids up to the last image, and the salt, which names the images."""
    images = placeholder_columns(model.config, torch.tensor(ids)[None])
    if not images:
        return None
    return hashlib.sha256(ids[: images[-1] + 1].tobytes()).digest() + salt_bytes("match", salt)


def remember(model_cache: ModelCache, model: Any, ids: Ids, salt: Salt, offset: Any) -> None:
    """Keep the offset that all images among these ids make."""
    if (key := _key(model, ids, salt)) is not None:
        offsets = _published.setdefault(model_cache, OrderedDict())
        offsets[key] = offset
        offsets.move_to_end(key)
        if len(offsets) > _MAX_REMEMBERED:
            offsets.popitem(last=False)


def recall(model_cache: ModelCache, model: Any, ids: Ids, salt: Salt) -> torch.Tensor | None:
    """What `remember` has kept for the images among these ids."""
    offsets = _published.get(model_cache)
    return offsets.get(_key(model, ids, salt) or b"") if offsets else None
