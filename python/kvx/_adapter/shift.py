"""`shift=True`: finds a model's RoPE from the keys that it makes of one token at several positions.

A config tells neither how channels are paired, nor which layers have no RoPE, nor whether a cast
has rounded the frequencies. The keys tell all that, and show when positions act in any other way.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from .._rope import Rope
from .layout import ModelLayout
from .rope import Settings, rescaling_length, rope_settings

Keys = npt.NDArray[np.float64]  # [PROBED_POSITIONS, KV heads, head dim]

# A float32 angle is exact at a power of 2. Each position refines the frequencies, and is near
# enough to the one before it to tell how many whole turns it has made.
PROBED_POSITIONS = (0, *(4**power for power in range(11)))
# The share of the keys' length that may stay unexplained. Rounding to bfloat16 leaves about 0.003.
_MOST_MISFIT = 0.05
_QUERY_SCALINGS = "attn_temperature_tuning", "llama_4_scaling_beta"


class UnshiftableError(ValueError):
    """The model's sinks cannot be moved. `reason` is a clause that can follow "because"."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(f"{operation}: shift cannot work, because {reason}. Leave it out.")
        self.reason = reason


def check_request(operation: str, layout: ModelLayout, options: dict[str, Any]) -> None:
    """Raise ValueError unless the options give a shift something to do."""
    if options.get("window") is None or not options.get("sink_tokens"):
        raise ValueError(f"{operation}: shift is given alone. Give window= and sink_tokens= too.")
    if all(spec.window for spec in layout.layers):
        raise UnshiftableError(operation, "all of the model's layers have windows of their own")


def check_settings(operation: str, settings: Settings) -> None:
    """Raise UnshiftableError if the config shows that no shift can work."""
    if np.isfinite(rescaling_length(settings)):
        raise UnshiftableError(operation, "the model's RoPE changes its scale with the length")
    rope = rope_settings(settings)
    if any(settings.get(name) or rope.get(name) for name in _QUERY_SCALINGS):
        raise UnshiftableError(operation, "the model scales its queries by their positions")


def refuse_learned_positions(operation: str) -> NoReturn:
    raise UnshiftableError(
        operation, "the model has learned positions, or others than a RoPE without end"
    )


def _pairs(keys: Keys, count: int, interleaved: bool) -> npt.NDArray[np.complex128]:
    if interleaved:
        return keys[..., 0 : 2 * count : 2] + 1j * keys[..., 1 : 2 * count : 2]
    return keys[..., :count] + 1j * keys[..., count : 2 * count]


def _fitted(keys: Keys, count: int, interleaved: bool) -> Rope:
    pairs = _pairs(keys, count, interleaved)
    turns = (pairs * pairs[0].conj()).sum(axis=1)
    frequencies = np.zeros(count)
    for position, turn in zip(PROBED_POSITIONS[1:], turns[1:], strict=True):
        frequencies += np.angle(turn * np.exp(-1j * frequencies * position)) / position
    return Rope(frequencies.tolist(), interleaved)


def _misfit(keys: Keys, rope: Rope) -> float:
    count = len(rope.frequencies)
    if 2 * count > keys.shape[-1]:
        return np.inf
    pairs = _pairs(keys, count, rope.interleaved)
    angles = np.outer(PROBED_POSITIONS, rope.frequencies)[:, None]
    unturned = keys[..., 2 * count :]
    turned_error = np.linalg.norm(pairs - pairs[0] * np.exp(1j * angles))
    error = np.hypot(turned_error, np.linalg.norm(unturned - unturned[0]))
    return float(error / np.linalg.norm(keys))


def _rope_of(operation: str, keys: Keys, known: list[Rope]) -> Rope:
    if not np.isfinite(keys).all() or not keys.any():
        raise UnshiftableError(operation, "the model's keys are all zero, or not finite")
    most_pairs = keys.shape[-1] // 2
    candidates = [*known, _fitted(keys, most_pairs, True)]
    candidates += [_fitted(keys, count, False) for count in range(most_pairs, 0, -1)]
    misfits = {rope: _misfit(keys, rope) for rope in candidates}
    least = min(misfits.values())
    if least > _MOST_MISFIT:
        refuse_learned_positions(operation)
    # Layers with equal ropes share their work, so a known one wins if it fits within rounding.
    return next(rope for rope, misfit in misfits.items() if misfit <= 2 * least + 1e-9)


def find_ropes(operation: str, layout: ModelLayout, keys: list[Keys]) -> list[Rope | None]:
    """The `shift` of kvx.Cache, from each layer's keys. A model's own windows show no sinks."""
    known = [Rope([])]
    ropes: list[Rope | None] = []
    for spec, layer_keys in zip(layout.layers, keys, strict=True):
        rope = None if spec.window else _rope_of(operation, layer_keys, known)
        if rope is not None and rope not in known:
            known.append(rope)
        ropes.append(rope)
    # Without RoPE in any layer, the positions are elsewhere, as in ALiBi. A window may hide it.
    if len(known) == 1 and None not in ropes:
        refuse_learned_positions(operation)
    return ropes
