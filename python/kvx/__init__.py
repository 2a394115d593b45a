"""The KV cache of a language model as a library.

Start at `Cache` and `Sequence.attend`. The examples assume `import kvx` and `import numpy as np`.
"""

from __future__ import annotations

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _core, cuda, metal, ops
from ._array.creation import asarray, empty, zeros
from ._array.methods import add_methods as _add_methods
from ._batch import Batch
from ._cache import Buffers, Cache, Stats
from ._core import (
    Array,
    CacheFullError,
    DeviceError,
    SnapshotError,
    devices,
    get_num_threads,
    set_num_threads,
)
from ._frameworks import from_dlpack
from ._paths import get_cmake_dir, get_include, get_plugin
from ._queue import Queue
from ._rope import Rope
from ._sequence import Codes, Sequence
from ._snapshot import Snapshot, inspect
from ._sparse import Sparse
from ._stores.contents import StoreEntry
from ._stores.store import PrefixStore

__version__ = _core.version

__all__ = [
    "Array",
    "Batch",
    "Buffers",
    "Cache",
    "CacheFullError",
    "Codes",
    "DeviceError",
    "PrefixStore",
    "Queue",
    "Rope",
    "Sequence",
    "Snapshot",
    "SnapshotError",
    "Sparse",
    "Stats",
    "StoreEntry",
    "asarray",
    "cuda",
    "devices",
    "empty",
    "from_dlpack",
    "get_cmake_dir",
    "get_include",
    "get_num_threads",
    "get_plugin",
    "inspect",
    "metal",
    "ops",
    "set_num_threads",
    "zeros",
]

_add_methods()

# Tracebacks and pickles name each class as users import it, whichever file defines it.
for _name in __all__:
    _public = globals()[_name]
    if isinstance(_public, type):
        _public.__module__ = __name__

if _TYPE_CHECKING:
    from . import jax as jax
    from . import llama_cpp as llama_cpp
    from . import mlx_lm as mlx_lm
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        # Adapters import their framework, so they load on first use.
        if name in ("jax", "llama_cpp", "mlx_lm", "torch", "transformers"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
