"""kvx as the cache of a Hugging Face transformers model."""

from .._adapter.host import explain_missing_extra as _explain_missing_extra
from ._versions import explain_unsupported_version as _explain_unsupported_version

with _explain_missing_extra(__name__, extra="transformers"):
    import torch as _torch  # noqa: F401
    import transformers as _transformers

with _explain_unsupported_version(_transformers.__version__):
    from . import _attention
    from ._cache import Cache
    from ._pool import Pool
    from ._reuse import load, match, model_id, publish, save

    _attention.register()

__all__ = ["Cache", "Pool", "load", "match", "model_id", "publish", "save"]

Cache.__module__ = __name__
Pool.__module__ = __name__
