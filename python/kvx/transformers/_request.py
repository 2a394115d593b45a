"""Reads a call of `generate` before it is made: its rows, their padding and their other inputs."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from .._adapter.fed_ids import Ids
from .._adapter.stops import Span
from ._continuing import can_continue_with_padding
from ._inputs import further_inputs, token_marks
from ._media import Item, UnknownMediaError, find_items, join_inputs

_GENERATE = inspect.signature(GenerationMixin.generate)
_SETTINGS = {*_GENERATE.parameters, *vars(GenerationConfig())}  # type: ignore[no-untyped-call]
# With any of these, the keys do not follow from the ids, or the result needs all of the prompt.
_UNSHARED_KEYWORDS = (
    "inputs_embeds",
    "position_ids",
    "custom_generate",
    "token_healing",
    "output_attentions",
    "output_hidden_states",
    "use_mtp",
)
# Any other keyword that reaches the model may change its keys.
_HARMLESS_KEYWORDS = (
    "input_ids",
    "attention_mask",
    "logits_to_keep",
    "tokenizer",
    "assistant_tokenizer",
    "trust_remote_code",
)
_MARK_SHIFT = 32


@functools.cache
def _forward_takes(model_class: Any, name: str) -> bool:
    return name in inspect.signature(model_class.forward).parameters


def unwrapped(model: Any) -> Any:
    """The model to which torch.compile's wrapper, and PEFT's, pass `generate` on."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class GenerateCall:
    """The arguments of one call.

    Attributes:
        keywords: All of them, by name.
        why_unshared: Why the call can reuse nothing, as a clause. The rest is set only without one.
        ids: [rows, columns].
        paddings: Each row's columns before its first token.
        prompts: Each row's ids without padding, in which token types and images count too.
    """

    def __init__(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.model = unwrapped(model)
        bound = _GENERATE.bind(model, *arguments, **keywords).arguments
        self.keywords = {**bound.pop("kwargs", {}), **bound}
        del self.keywords["self"]
        for name in "cache", "past_key_values", "cache_implementation":
            if self.keywords.pop(name, None) is not None:
                raise ValueError(
                    f"generate: {name} is given, but a pool has its own. Leave it out."
                )
        self._items: list[Item] = []
        try:
            self.why_unshared = self._read()
        except UnknownMediaError as error:
            self.why_unshared = str(error)

    def setting(self, name: str) -> Any:
        """A generation setting, from wherever it is given."""
        if name in self.keywords:
            return self.keywords[name]
        own = getattr(self.keywords.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if own is None else own

    @property
    def has_drafts(self) -> bool:
        names = "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"
        return any(self.setting(name) is not None for name in names)

    @property
    def has_beams(self) -> bool:
        return bool((self.setting("num_beams") or 1) > 1)

    @property
    def longest_first_pass(self) -> float:
        """How far the pass that ends the prompt may reach. Drafts are a part of it."""
        columns = self.ids.shape[1]
        if not self.has_drafts:
            return columns
        return columns + (self.setting("max_new_tokens") or math.inf)

    @property
    def repeats(self) -> int:
        """How many rows `generate` makes of each prompt."""
        return max(self.setting(name) or 1 for name in ("num_beams", "num_return_sequences"))

    def _read(self) -> str | None:
        keywords = self.keywords
        for name in _UNSHARED_KEYWORDS:
            value = self.setting(name)
            if value is not None and value is not False:
                return f"the call has {name}"
        if self.model.__class__.generate is not GenerationMixin.generate:
            return "the model has a generate of its own, which may feed it other ids"
        ids = keywords.get("inputs", keywords.get("input_ids"))
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.numel() == 0:
            return "the call has no ids of [rows, tokens]"
        if not _forward_takes(self.model.__class__, "attention_mask"):
            return "the model takes no attention mask"
        self.ids = ids
        self._mask = self._attention_mask()
        if self._mask.shape != ids.shape:
            return "the attention mask has another shape than the ids"
        shown = self._mask.cpu().numpy() != 0
        self.paddings: list[int] = (~shown).sum(1).tolist()
        if not shown[:, -1].all() or (shown[:, :-1] > shown[:, 1:]).any():
            return "the attention mask hides more than padding on the left"
        self._takes_positions = _forward_takes(self.model.__class__, "position_ids")
        if any(self.paddings) and not self._takes_positions:
            return "the model takes no positions, so padding would move its tokens"
        if any(self.paddings) and not can_continue_with_padding(self.model.config):
            return "the model misplaces padding once its cache is filled"
        return self._read_prompts()

    def _attention_mask(self) -> torch.Tensor:
        """The call's mask, or transformers' default, which hides a padding id that ends no text."""
        mask: torch.Tensor | None = self.keywords.get("attention_mask")
        if mask is not None:
            return mask
        padding = self.setting("pad_token_id")
        if padding is None or int(padding) in self.end_ids():
            return torch.ones_like(self.ids)
        return (self.ids != int(padding)).long()

    def end_ids(self) -> list[int]:
        ends = self.setting("eos_token_id")
        return [] if ends is None else torch.as_tensor(ends).view(-1).tolist()

    def _read_prompts(self) -> str | None:
        given = {name: x for name, x in self.keywords.items() if x is not None}
        inputs = {name: x for name, x in given.items() if name not in _SETTINGS}
        self._types = {name: x for name, x in inputs.items() if name.endswith("token_type_ids")}
        if any(getattr(x, "shape", None) != self.ids.shape for x in self._types.values()):
            return "the token types have another shape than the ids"
        self._media = {name: inputs[name] for name in further_inputs(inputs)}
        if self._media and self.has_drafts:
            return "the call has both drafts and images or sounds"
        if others := inputs.keys() - {*_HARMLESS_KEYWORDS, *self._types, *self._media}:
            return f"the call has {min(others)}"

        ids = self.ids.cpu().numpy().astype(np.int64)
        self.prompts: list[Ids] = [row[pad:] for row, pad in zip(ids, self.paddings, strict=True)]
        self._items = find_items(self.model.config, self.prompts, self._media)
        for item in self._items:
            item.write_key(self.prompts[item.row])
        marks = token_marks(self.model, self._types, len(ids), 0, ids.shape[1])
        if marks is not None:
            ids += np.where(ids < 0, 0, marks.cpu().numpy().astype(np.int64) << _MARK_SHIFT)
        return None

    def spans(self, row: int) -> list[Span]:
        return [(item.start, item.end) for item in self._items if item.row == row]

    @functools.cached_property
    def _positions(self) -> torch.Tensor:
        """[rows, columns], after a further axis if the model places images in 3 dimensions."""
        inputs = {"attention_mask": self._mask, **self._types, **self._media}
        positions: torch.Tensor = self.model._prepare_position_ids_for_generation(self.ids, inputs)
        return positions.expand(*positions.shape[:-2], *self.ids.shape)

    def feed(self, row: int, cache: Any, start: int, stop: int) -> None:
        """Run the model on some of a row's tokens, with only the images that are among them."""
        chunk = self.setting("prefill_chunk_size") or stop
        while start < stop:
            end = min(start + chunk, stop)
            end = next((last for first, last in self.spans(row) if first < end < last), end)
            self._run_pass(row, cache, start, end)
            start = end

    @torch.no_grad()
    def _run_pass(self, row: int, cache: Any, start: int, stop: int) -> None:
        padding = self.paddings[row]
        place = slice(row, row + 1), slice(padding, padding + stop)
        inputs = {name: types[place] for name, types in self._types.items()}
        inputs |= join_inputs([x for x in self._items if x.row == row and start <= x.start < stop])
        if self._takes_positions:
            inputs["position_ids"] = self._positions[(..., *place)]
        settings: dict[str, Any] = {"use_cache": True}
        if self.model._supports_logits_to_keep():
            settings["logits_to_keep"] = 1
        prepared = self.model.prepare_inputs_for_generation(
            self.ids[place],
            next_sequence_length=stop - start,
            is_first_iteration=True,
            cache=cache,
            attention_mask=self._mask[place],
            **inputs,
            **settings,
        )
        self.model(**prepared)

    def position_offset(self) -> torch.Tensor | None:
        """For a single prompt with images: the offset that `_offsets` explains."""
        if not self._items or len(self.prompts) > 1 or not self._has_offset():
            return None
        return (self._positions[-1, :, -1:] + 1 - len(self.prompts[0])).clone()

    def _has_offset(self) -> bool:
        return hasattr(self.model.base_model, "rope_deltas") and self._takes_positions

    def keywords_for_the_rest(self) -> dict[str, Any]:
        """The keywords for the model's `generate`, once the cache holds all images."""
        keywords = {name: x for name, x in self.keywords.items() if name not in self._media}
        keywords["attention_mask"] = self._mask
        # Such a model would add the offset that the images of its latest request have left.
        if self._has_offset():
            keywords["position_ids"] = self._positions
        return keywords
