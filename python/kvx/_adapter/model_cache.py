"""A kvx.Cache for one model, and what the user's options mean for that model."""

from __future__ import annotations

import functools
from typing import Any

from .. import _core, _options
from .._cache import Cache
from .._sparse import is_sketch
from .host import Host
from .layout import ModelLayout

Options = dict[str, Any]  # keyword arguments of kvx.Cache


class ModelCache:
    """The memory behind an adapter's caches. Any number of `ModelBatch`es may share one.

    Attributes:
        cache: The `kvx.Cache`.
        options: The user's options, without the defaults that the layout gives.
        adds_window: Whether the user gave a window. The model and its masks know nothing of it.
        is_shifted: Whether the sinks stand just before that window. `options` then has the ropes.
        sink_horizon: The position from which unshifted sinks are further away than the model was
            trained for, or None.
        longest_window: Of the model's windows or the user's, or 0 if there is none.
        is_sparse: Whether a single query attends to only some tokens.
        has_exact_tokens: Whether a query sees the last tokens before it unquantized.
        needs_query_positions: Whether the result depends on which token a query belongs to.
        padding_conflicts: For each option that favours a sequence's first tokens, and so would
            be spent on left padding, the words that say how to turn it off.
        first_contents: With a model id of the user's, a hash of the first model that matched here
            under each of the latest salts.
    """

    def __init__(self, host: Host, layout: ModelLayout, options: Options) -> None:
        self.host = host
        self.layout = layout
        self.options = options
        self.adds_window = options.get("window") is not None
        self.is_shifted = options.get("shift") not in (None, False)
        self._windows = self._layer_windows()
        self.cache = self._make_cache()
        self.longest_window = max(window or 0 for window in self._windows)
        has_fixed_sinks = options.get("sink_tokens") and not self.is_shifted
        self.sink_horizon = layout.context_length if has_fixed_sinks else None
        self.first_contents: dict[bytes, bytes] = {}

        exact_first, exact_last = _core.exact_tokens(self.cache._native)
        self.is_sparse = self.cache._shared.sparse is not None
        self.has_exact_tokens = exact_last > 0
        self.needs_query_positions = self.adds_window or self.is_sparse or self.has_exact_tokens

        self.padding_conflicts: list[str] = []
        if options.get("sink_tokens"):
            self.padding_conflicts.append("leave out sink_tokens")
        if exact_first:
            self.padding_conflicts.append(f"pass exact_tokens=(0, {exact_last})")
        # The sketch has no such conflict, as it finds a row's first tokens through the mask.
        if self.is_sparse and not is_sketch(self.cache._shared.sparse):
            self.padding_conflicts.append("leave out sparse")

    @property
    def has_model_id(self) -> bool:
        """Whether the cache knows whose keys and values it holds."""
        return bool(self.options.get("model_id"))

    @functools.cached_property
    def formats(self) -> set[str]:
        """The names of the formats that any layer's keys or values have."""
        identity = dict(_core.identity(self.cache._native))
        return {name for side in ("key", "value") for name in identity[f"{side}_format"].split(",")}

    @functools.cached_property
    def fuses_latents(self) -> bool:
        """Whether the options allow latent attention straight from the stored bytes."""
        return not self.longest_window and _core.can_attend_to_latents(self.cache._native)

    @functools.cached_property
    def stores_models_dtype(self) -> bool:
        """Whether every layer holds the very numbers that the model gave it."""
        return self.formats == {self.layout.dtype} and not self.options.get("rotate")

    @property
    def asks_for_fast(self) -> bool:
        """Whether the user has asked for that precision, and does not just get it by default."""
        return (self.options.get("precision") or "").strip().lower() == "fast"

    def has_lost_tokens(self) -> bool:
        """Whether a GPU's failure has made the cache useless for all its requests."""
        return _core.has_lost_tokens(self.cache._native)

    def shown_past(self, layer: int, length: int) -> int:
        """How many of `length` stored tokens a model's mask needs to cover, beside new tokens."""
        window = self._windows[layer]
        if self.is_shifted and window:
            return min(length, window - 1)
        return self.layout.layers[layer].visible_past(length)

    def _layer_windows(self) -> list[int | None]:
        own = [spec.window for spec in self.layout.layers]
        if (
            any(own)
            and not self.is_shifted
            and (self.adds_window or self.options.get("sink_tokens"))
        ):
            raise ValueError(
                f"{self.host.constructor_name}: this model has sliding windows of its own, and kvx "
                "follows them. Leave out window and sink_tokens, or pass shift=True, with which "
                "they are for its other layers."
            )
        given = _options.or_default("window", self.options.get("window"), own, _options.integer)
        return [window or other for window, other in zip(own, given, strict=True)]

    def _make_cache(self) -> Cache:
        layers = self.layout.layers
        defaults: Options = {
            "format": self.layout.dtype,
            "device": self.layout.device,
            "value_dim": [spec.value_dim for spec in layers],
        }
        options: Options = self.options | {"window": self._windows}
        for name, default in defaults.items():
            if options.get(name) is None:
                options[name] = default
        kv_heads = [spec.kv_heads for spec in layers]
        head_dims = [spec.head_dim for spec in layers]
        return Cache(len(layers), kv_heads, head_dims, **options)

    def check_dense_is_equivalent(self, reason: str) -> None:
        """Raise ValueError if the host's attention over dense copies would ignore an option.

        Args:
            reason: Why attention is not fused, as a clause that can follow "because".
        """
        if self.adds_window:
            action = "apply the window"
        elif self.is_sparse:
            action = "attend sparsely"
        else:
            return
        raise ValueError(f"kvx cannot {action}, because {reason}. {self.host.dense_refusal_advice}")

    def left_padding_error(self) -> ValueError:
        """The error for a batch that stores left padding, despite `padding_conflicts`."""
        return ValueError(
            "kvx would take padding for the first tokens of this batch. Generate for one prompt "
            f"at a time, or {' and '.join(self.padding_conflicts)}."
        )
