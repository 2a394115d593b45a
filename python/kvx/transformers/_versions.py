"""The releases of transformers that the adapter supports. pyproject.toml has the same range."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

OLDEST = (5, 24)
NEXT_MAJOR = 6


def _is_supported(version: str) -> bool:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    return OLDEST <= release < (NEXT_MAJOR, 0)


@contextmanager
def explain_unsupported_version(version: str) -> Iterator[None]:
    """Around the adapter's imports: name an unsupported version in their error, or else warn."""
    if _is_supported(version):
        yield
        return
    requirement = f"transformers>={OLDEST[0]}.{OLDEST[1]},<{NEXT_MAJOR}"
    problem = f"kvx supports {requirement}, but {version} is installed"
    fix = f'Run: pip install "{requirement}"'
    try:
        yield
    except Exception as error:
        raise ImportError(f"{problem}, with which it cannot be imported. {fix}") from error
    warnings.warn(f"{problem}, and may give wrong results. {fix}", RuntimeWarning, stacklevel=3)
