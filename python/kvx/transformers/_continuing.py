"""The few models that cannot go on from a filled cache, whichever kind of cache it is."""

from __future__ import annotations

from typing import Any


def can_continue(config: Any, held: int, length: int) -> bool:
    """Whether a model that has `held` tokens of a prompt gives what it gives for all `length`."""
    if config.model_type in ("cpmant", "xlm"):
        # These add tokens of their own to the cache, and expect the whole text in each call.
        return False
    if config.model_type == "recurrent_gemma":
        # Its recurrent state is in the model, and its cache always reports that it is empty.
        return False
    if config.model_type in ("jamba", "prophetnet", "zamba"):
        # For more tokens ProphetNet fails, and the others start their recurrent state from zero.
        return length - held == 1
    if config.model_type == "moshi":
        # Its cache has a window but its mask has none, so the first call sees more than later ones.
        return length <= (config.sliding_window or length)
    return True


def can_continue_with_padding(config: Any) -> bool:
    # GIT takes a filled cache to start with an image, and moves the mask by that image's length.
    return bool(config.model_type != "git")
