"""Loading a model for a command, in any framework."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import UserError


def load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call a loader, such as `from_pretrained`, with a name on the hub or a folder."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"the model {name} is no folder. Give the folder that holds config.json.")
    try:
        return loader(name, **options)
    except Exception as error:  # the hub, the file readers and the models each have their own
        lines = str(error).strip().splitlines() or [repr(error)]
        raise UserError(f"cannot load the model {name}: {lines[0]}") from None


def causal_context(config: Any, name: str) -> int | None:
    """How many tokens a causal transformers model takes. Refuses an encoder-decoder."""
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder. Choose a causal language model.")
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
