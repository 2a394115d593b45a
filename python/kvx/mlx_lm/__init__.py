"""kvx as the prompt cache of an mlx-lm model."""

from .._adapter.host import explain_missing_extra as _explain_missing_extra

with _explain_missing_extra(__name__, extra="mlx"):
    import mlx_lm as _mlx_lm  # noqa: F401

from . import _placeholder
from ._cache import make_prompt_cache
from ._pool import Pool
from ._reuse import load, match, model_id, publish, save

__all__ = ["Pool", "load", "make_prompt_cache", "match", "model_id", "publish", "save"]

make_prompt_cache.__module__ = __name__
Pool.__module__ = __name__
_placeholder.wrap_mlx_attention()
