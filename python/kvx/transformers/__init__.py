"""kvx as the cache of a Hugging Face transformers model."""

try:
    import torch as _torch  # noqa: F401
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"kvx.transformers needs {error.name}. Install kvx with its extra: "
        'pip install ".[transformers]"',
        name=error.name,
    ) from error

from . import _attention
from ._cache import Cache
from ._reuse import load, match, model_id, publish, save

__all__ = ["Cache", "load", "match", "model_id", "publish", "save"]

Cache.__module__ = __name__
_attention.register()
