"""A prompt's images, videos and sounds: which tokens each has, and which part of the inputs."""

from __future__ import annotations

import hashlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from .._adapter.fed_ids import Ids

# The first of these words that an input's name has tells its kind.
_KIND_BY_WORD = {
    "video": "video",
    "second_per_grid": "video",
    "audio": "audio",
    "feature": "audio",
    "input_values": "audio",
    "image": "image",
    "pixel": "image",
}


class UnknownMediaError(Exception):
    """Its message is a clause that can follow "because"."""


class Item(NamedTuple):
    """One image, video or sound. Where they cannot be told apart, it is all of one kind."""

    row: int
    start: int
    end: int
    placeholder: int
    inputs: dict[str, torch.Tensor]

    def write_key(self, ids: Ids) -> None:
        """Put a hash of the inputs in place of the item's ids, as numbers that no token has."""
        digest = hashlib.sha256()
        for name, value in sorted(self.inputs.items()):
            digest.update(repr([name, value.dtype, value.shape]).encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        words = np.frombuffer(digest.digest(), np.int64) | np.iinfo(np.int64).min
        places = self.start + np.flatnonzero(ids[self.start : self.end] == self.placeholder)
        ids[places] = np.resize(words, len(places))


def join_inputs(items: list[Item]) -> dict[str, torch.Tensor]:
    """The model's inputs for just these items."""
    names = dict.fromkeys(name for item in items for name in item.inputs)
    return {name: torch.cat([x.inputs[name] for x in items if name in x.inputs]) for name in names}


def find_items(config: Any, prompts: list[Ids], inputs: dict[str, Any]) -> list[Item]:
    """The items of all rows, by their places in the prompts without padding.

    Raises:
        UnknownMediaError: An input cannot be tied to tokens.
    """
    by_kind: dict[str, dict[str, torch.Tensor]] = {}
    for name, value in inputs.items():
        kind = next((kind for word, kind in _KIND_BY_WORD.items() if word in name), None)
        if kind is None or not isinstance(value, torch.Tensor) or value.ndim == 0:
            raise UnknownMediaError(f"it does not know which tokens depend on {name}")
        by_kind.setdefault(kind, {})[name] = value
    items = [x for kind, own in by_kind.items() for x in _items_of(kind, config, prompts, own)]
    items.sort(key=lambda item: item[:2])
    for item, following in itertools.pairwise(items):
        if item.row == following.row and item.end > following.start:
            raise UnknownMediaError("the tokens of two kinds of input are mixed")
    if any(item.end == len(prompts[item.row]) for item in items):
        raise UnknownMediaError("a prompt ends within an image or a sound")
    return items


def _items_of(
    kind: str, config: Any, prompts: list[Ids], inputs: dict[str, torch.Tensor]
) -> list[Item]:
    placeholder = getattr(config, f"{kind}_token_id", None)
    runs = [
        (row, *run) for row, prompt in enumerate(prompts) for run in _runs(prompt == placeholder)
    ]
    if not runs or not isinstance(placeholder, int):
        raise UnknownMediaError(f"it finds no tokens for {next(iter(inputs))}")
    parts = {name: _split(kind, value, len(runs), inputs) for name, value in inputs.items()}
    if all(parts.values()):
        return [
            Item(*run, placeholder, {name: own[index] for name, own in parts.items()})
            for index, run in enumerate(runs)
        ]
    if len(prompts) > 1:
        raise UnknownMediaError(f"it cannot tell which row each {kind} belongs to")
    return [Item(0, runs[0][1], runs[-1][2], placeholder, inputs)]


def _runs(flags: Any) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _split(
    kind: str, value: torch.Tensor, count: int, inputs: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """One part for each run of tokens, or none if that is not how the input is laid out."""
    grid = inputs.get(f"{kind}_grid_thw")
    if grid is not None and value is not grid and len(grid) == count:
        # Qwen's models and their kin list the patches of all images one after the other.
        patches = grid.prod(1).tolist()
        if len(value) == sum(patches):
            return tuple(torch.split(value, patches))
    # Five axes may be [rows, images, ...] as well as [images, tiles, ...].
    may_be_by_row = kind == "image" and value.ndim > 4 and "image_sizes" not in inputs
    return tuple(torch.split(value, 1)) if len(value) == count and not may_be_by_row else ()
