"""Stops: the places in a prompt from which a later request can go on.

Whole blocks of keys and values are not always enough. A window has freed its older tokens, a
recurrent state is of one length only, and a hit must not end within an image. So kvx keeps what
is needed at a few places.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._frameworks import from_dlpack
from .._sequence import Sequence
from .model_cache import ModelCache

Span = tuple[int, int]  # the tokens of an image or a sound

# A recurrent state takes about as much memory as the keys and values of a thousand tokens.
_LEAST_INTERVAL = 2048
_WINDOWS_PER_INTERVAL = 4
_COUNT_BYTES = 4


def needs_stops(model_cache: ModelCache) -> bool:
    """Whether the end of an answer cannot serve for the prompt before it."""
    return bool(model_cache.longest_window or model_cache.layout.other_states)


def choose_stops(
    model_cache: ModelCache, held: int, known: int, length: int, spans: Iterable[Span] = ()
) -> list[int]:
    """The lengths to stop at, in order, for a prompt of which a cache holds the first tokens.

    Args:
        model_cache: The memory that the prompt goes to.
        held: The tokens that were reused.
        known: Where the prompt parts from all earlier ones.
        length: All its tokens. The last is never within a stop, as a model needs one to compute.
        spans: Its images and sounds.
    """
    stops = set()
    if needs_stops(model_cache):
        interval = max(_LEAST_INTERVAL, _WINDOWS_PER_INTERVAL * model_cache.longest_window)
        candidates = *range(interval, length, interval), known, length - 1
        # A stop costs a forward pass, which a few tokens do not repay.
        stops = {stop for stop in candidates if stop >= held + model_cache.cache.block_size}
    for start, end in spans:
        stops = {start if start < stop < end else stop for stop in stops} | {end}
    return sorted(stop for stop in stops if held < stop < length)


def pack_stop(model_cache: ModelCache, sequence: Sequence, states: bytes) -> bytes:
    """A stop at a sequence's end: its tokens past the last whole block, and the host's states."""
    end = len(sequence)
    count = end % model_cache.cache.block_size
    parts = [count.to_bytes(_COUNT_BYTES, "little")]
    for layer in range(model_cache.cache.layers if count else 0):
        sides = sequence.read(layer, end - count, end, dtype="float32", exact=True)
        parts += [np.asarray(side).tobytes() for side in sides]
    return b"".join([*parts, states])


def unpack_stop(model_cache: ModelCache, sequence: Sequence, stop: bytes) -> bytes:
    """Append a stop's tokens to the whole blocks before it, and return the host's states."""
    count = int.from_bytes(stop[:_COUNT_BYTES], "little")
    offset = _COUNT_BYTES
    for layer, spec in enumerate(model_cache.layout.layers if count else ()):
        sides = []
        for dim in spec.head_dim, spec.value_dim:
            rows = np.frombuffer(stop, np.float32, count * spec.kv_heads * dim, offset)
            offset += rows.nbytes
            sides.append(from_dlpack(rows.reshape(count, -1, dim)).to(model_cache.cache.device))
        sequence.append(layer, *sides)
    return stop[offset:]
