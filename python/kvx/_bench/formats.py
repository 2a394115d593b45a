"""What a format costs, as the library itself tells it, so that no table here lists the formats."""

from __future__ import annotations

from .. import Cache, _core


def bits_per_value(format: str, dim: int = 128) -> float:
    """The stored bits of one value in a head of this size, with its share of the scales."""
    cache = Cache(1, 1, dim, format=format)
    cache.reserve(1)
    values_in_a_block = 2 * dim * cache.block_size
    return 8 * cache.stats().reserved_bytes / values_in_a_block


def has_own_rows(format: str) -> bool:
    """Whether a token's bytes stand alone, as `kvx.ops` needs."""
    return _core.frames_size(Cache(1, 1, 32, format=format)._native) == 0
