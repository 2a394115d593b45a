"""kvx as the prompt cache of an mlx-lm model."""

try:
    import mlx_lm as _mlx_lm  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'kvx.mlx_lm needs {error.name}. Install kvx with its extra: pip install ".[mlx]"',
        name=error.name,
    ) from error

from . import _handle
from ._cache import make_prompt_cache
from ._reuse import load, match, model_id, publish, save

__all__ = ["load", "make_prompt_cache", "match", "model_id", "publish", "save"]

make_prompt_cache.__module__ = __name__
_handle.install()
