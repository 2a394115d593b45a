"""kvx's operators for torch.compile and torch.export, which are `torch.ops.kvx.*`.

Tracing a call of kvx imports this module. Import it yourself only to load an exported program.
"""

from . import _pools as _pools
from . import _steps as _steps

__all__: list[str] = []
