"""Reads from an mlx-lm model all that its keys and values depend on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from .._adapter.maker import SAMPLE_SIZE
from .._adapter.reader import DROPOUT_CONDITION, ModelReader
from .._adapter.rope import Settings
from ._rewritten import is_rewritten


def _sample_of(weight: Any) -> Any:
    """Values from all over the weight."""
    step = max((weight.size - 1) // (SAMPLE_SIZE - 1), 1)
    return weight.reshape(-1)[::step]


def _drops_values(module: Any) -> bool:
    # The module keeps the share of values that it lets through.
    return isinstance(module, nn.Dropout) and module.training and module._p_1 != 1


class _MlxReader(ModelReader):
    def config(self, model: Any) -> Any:
        config = getattr(model, "args", None) or getattr(model, "config", None)
        return config if hasattr(config, "__dict__") else None

    def settings(self, model: Any) -> Settings:
        if not hasattr(model, "args"):
            return {}
        settings: Settings = vars(model.args)
        text_config = settings.get("text_config")
        if not text_config:
            return settings
        if isinstance(text_config, dict):
            return text_config
        return dict(vars(text_config))

    def weights(self, model: Any, settings: Settings) -> Iterable[tuple[str, Any]]:
        weights: list[tuple[str, Any]] = tree_flatten(model.parameters())
        return weights

    def lora_states(self, model: Any) -> list[Any]:
        modules = model.named_modules()
        return [[name, module.scale] for name, module in modules if hasattr(module, "lora_a")]

    def module_settings(self, model: Any) -> list[Any]:
        ids = [[name, vars(module).get("eos_token_id")] for name, module in model.named_modules()]
        return [entry for entry in ids if entry[1] is not None]

    def quick_state(self, model: Any) -> Hashable:
        # A module is a dict of its weights and its children. MLX keeps no versions.
        state: list[Hashable] = []
        containers = [model]
        for container in containers:
            if isinstance(container, dict):
                if "lora_a" in container:
                    state.append(getattr(container, "scale", None))
                # MLX does not count private arrays as weights, and some models keep tables there.
                entries = [entry for name, entry in container.items() if str(name)[:1] != "_"]
            else:
                entries = container
            for entry in entries:
                if isinstance(entry, dict | list):
                    containers.append(entry)
                elif isinstance(entry, mx.array) and not is_rewritten(container):
                    state.append(id(entry))
        return tuple(state)

    def sample(self, model: Any) -> Callable[[], bytes]:
        groups = defaultdict(list)
        for _, weight in tree_flatten(model.parameters()):
            groups[str(weight.dtype)].append(_sample_of(weight))
        joined = [mx.concatenate(samples).view(mx.uint8) for samples in groups.values()]
        # Unevaluated samples would keep the weights alive. MLX refuses this while it is tracing.
        with suppress(ValueError):
            mx.async_eval(joined)  # type: ignore[no-untyped-call]
        return lambda: b"".join(np.array(samples).tobytes() for samples in joined)

    def contains(self, model: Any, part: Any) -> bool:
        return any(module is part for module in model.modules())

    def call_condition(self, model: Any) -> str | None:
        if model.training and any(_drops_values(module) for module in model.modules()):
            return DROPOUT_CONDITION
        return None


READER = _MlxReader()
