"""The first part of a model's id, which is the whole id that kvx 0.1.0 gave.

That release filed snapshots and prefixes under it, so any change to the result makes them miss.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from .. import _core
from .rope import Settings, rope_settings

# Beside RoPE's, these settings change the keys while the weights stay the same.
COUNTED_SETTINGS = re.compile(
    r"model_type|\w*norm_eps(ilon)?|hidden_act|attn_logit_softcapping|query_pre_attn_scalar"
    r"|\w+_multiplier"
)
# mlx-lm's configs leave out the usual activation, so it must not count in transformers' either.
_USUAL_ACTIVATION = "silu"


def _describe_settings(settings: Settings) -> dict[str, Any]:
    described = rope_settings(settings)
    for name, value in settings.items():
        if COUNTED_SETTINGS.fullmatch(name) and value not in (None, _USUAL_ACTIVATION):
            # One host's config may have 1 where the other's has 1.0.
            described[name] = float(value) if isinstance(value, int) else value
    return described


def _describe_weights(weights: Iterable[tuple[str, Any]]) -> list[tuple[str, tuple[int, ...], int]]:
    described = []
    for name, weight in weights:
        # The output layer has no part in the keys, and a host may tie it to the embeddings or not.
        if name.startswith("lm_head."):
            continue
        short_name = name.removeprefix("model.").removeprefix("transformer.")
        described.append((short_name, tuple(weight.shape), _core.fingerprint(weight)))
    return sorted(described)


def derive_former_id(
    settings: Settings, weights: Iterable[tuple[str, Any]], lora_states: list[Any]
) -> str:
    """Hash a model. It reads every weight, as no cheaper test sees all changes in place.

    Args:
        settings: The config of the model's text decoder.
        weights: Each weight's name and tensor.
        lora_states: For each layer with an adapter such as LoRA, what its weights do not show.

    Returns:
        The model's type, a hyphen and 32 hexadecimal digits.
    """
    parts = [_describe_settings(settings), _describe_weights(weights), lora_states]
    text = json.dumps(parts, sort_keys=True, default=str)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{settings.get('model_type')}-{digest[:32]}"
