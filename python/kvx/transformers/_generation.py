"""Makes a filled cache fit the prompt that `generate` is about to run.

transformers takes whatever a cache holds for the prompt's first tokens, without looking. Here the
cache gives up the tokens for which that is wrong, and `generate` then computes them again.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationMixin

from .._adapter.calls import running_methods
from .._adapter.fed_ids import UNKNOWN, Ids, agreeing_length
from .._adapter.origin import Origin
from .._adapter.rope import keys_survive
from ._continuing import can_continue
from ._encoder import EncoderSample
from ._inputs import further_inputs, placeholder_columns, token_marks
from ._reader import READER

if TYPE_CHECKING:
    from ._batch import TorchBatch


class Generation(NamedTuple):
    """A call of `generate` that has prepared its inputs, and has not run the decoder yet."""

    model: Any
    ids: torch.Tensor
    """[rows, tokens]. It has no columns if the prompt is embeddings."""
    inputs: dict[str, Any]
    """All else that the model will be given."""
    has_drafts: bool
    mask_length: int | None
    """The columns of the decoder's attention mask, if it has one."""
    config: Any
    """The call's own copy of its `GenerationConfig`."""
    keywords: Mapping[str, Any]
    """The keywords as the user gave them."""

    @classmethod
    def running(cls) -> Generation | None:
        """The call that is taking a cache, or None if the caller is not transformers' own."""
        frame = next(running_methods(("generate",)), None)
        variables = {} if frame is None else frame.f_locals
        if not {"input_ids", "model_kwargs", "generation_mode", "kwargs"} <= variables.keys():
            return None
        model = variables["self"]
        inputs = variables["model_kwargs"]
        config = variables["generation_config"]
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        mask = inputs.get(f"{prefix}attention_mask")
        # A mask without padding is dropped, and only its length is kept.
        mask_length = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
        has_drafts = variables["generation_mode"].value == "assisted_generation"
        ids = variables["input_ids"]
        return cls(model, ids, inputs, has_drafts, mask_length, config, variables["kwargs"])

    def prepare(self) -> None:
        """See to it that the call will use its cache, or say why not."""
        if self.config.use_cache is False:
            # With it, each step would feed the whole text on top of what the cache holds.
            if "use_cache" in self.keywords:
                raise ValueError("generate: use_cache is False, but it has a cache. Leave one out.")
            # Many checkpoints have it off from their training.
            self.config.use_cache = True
        if getattr(self._peft_config(), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
            message = "kvx is not used, as prefix tuning replaces the cache with one of its own."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def renew_positions(self) -> None:
        """Work out the positions as for an empty cache, if the model keeps an offset for them.

        Qwen2-VL and its kin keep the offset that their last prompt's images made, and add it for
        any filled cache, whichever prompt that holds.
        """
        has_offset = getattr(self.model.base_model, "rope_deltas", None) is not None
        if not has_offset or "position_ids" in self.keywords or self.embeddings is not None:
            return
        # The images' sizes are only in the user's keywords, whose rows are not repeated for beams.
        repeats = max(self.config.num_beams, self.config.num_return_sequences)
        mask = self.inputs.get("attention_mask")
        inputs = {name: value for name, value in self.keywords.items() if name != "cache"}
        inputs["attention_mask"] = None if mask is None else mask[::repeats]
        positions = self.model._prepare_position_ids_for_generation(self.ids[::repeats], inputs)
        rows = len(self.ids) // repeats
        self.inputs["position_ids"] = positions.expand(-1, rows, -1).repeat_interleave(repeats, 1)

    def restore_positions(self, offset: torch.Tensor | None) -> None:
        """For a call whose images are all in the cache: go on with the offset that they made."""
        model = self.model.base_model
        if not hasattr(model, "rope_deltas") or "position_ids" in self.keywords:
            return
        if offset is None:
            if len(self.ids) == 1:
                message = "kvx does not know the positions of the cache's images. Pass them again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        model.rope_deltas = offset = offset.to(self.ids.device)
        mask = {"attention_mask": self.inputs.get("attention_mask")}
        text = GenerationMixin._prepare_position_ids_for_generation(self.model, self.ids, mask)  # type: ignore[no-untyped-call]
        self.inputs["position_ids"] = (text + offset).expand(1, len(self.ids), -1)

    @property
    def embeddings(self) -> torch.Tensor | None:
        """The decoder's prompt, [rows, tokens, width], if it is not given as ids."""
        if self.model.config.is_encoder_decoder:
            return None
        return self.inputs.get("inputs_embeds")

    @property
    def length(self) -> int:
        """The tokens in the prompt."""
        return (self.ids if self.embeddings is None else self.embeddings).shape[1]

    @property
    def has_only_new_tokens(self) -> bool:
        """Whether the caller leaves out the tokens that the cache holds, as a longer mask shows."""
        return self.mask_length is not None and self.mask_length > self.length

    def _peft_config(self) -> Any:
        """The config of the adapter that prepares the model's inputs, if one does."""
        owner = getattr(self.model.prepare_inputs_for_generation, "__self__", None)
        return getattr(owner, "active_peft_config", None)

    def adds_virtual_tokens(self) -> bool:
        """Whether the call goes through PEFT's prompt tuning, or its kin."""
        return getattr(self._peft_config(), "is_prompt_learning", False)

    def marks(self) -> list[list[int]]:
        """Each row's `token_marks`, for the whole prompt."""
        rows = len(self.ids)
        marks = None
        if not self.model.config.is_encoder_decoder:
            marks = token_marks(self.model, self.inputs, rows, 0, self.length)
        return [[0] * self.length] * rows if marks is None else marks.tolist()

    def has_other_encoder_input(self, sample: EncoderSample | None) -> bool:
        """Whether the encoder's output may differ from the sampled one."""
        outputs = self.inputs.get("encoder_outputs")
        if outputs is None or sample is None:
            return bool(self.model.config.is_encoder_decoder)
        states = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
        return not sample.equals(EncoderSample.of(states))


def _is_stand_in(ids: Ids) -> bool:
    """Some programs pass one id over and over in place of the tokens that the cache holds."""
    return len(ids) > 2 and bool((ids == ids[0]).all())


def _same_model_length(origin: Origin, generation: Generation, held: int) -> int:
    """How many first tokens were made by the model as it is now."""
    maker = origin.maker
    if maker is None:
        return held
    model = maker.whole_model(generation.model)
    if maker.confirmed_by(model) is None and not _has_unchanged_maker(origin, model):
        return 0
    condition = READER.call_condition(model)
    if origin.other_model is None:
        return held if condition is None else 0
    # A conversation may go on with the adapters that its earlier calls chose.
    if origin.other_model == (0, condition):
        return held
    return 0


def _has_unchanged_maker(origin: Origin, model: Any) -> bool:
    """Whether a part of the model, such as its base, made the tokens and is as it was."""
    assert origin.maker is not None
    part = origin.maker.reference()
    if part is None or part is model or not READER.contains(model, part):
        return False
    return origin.maker.confirmed_by(part) is not None


def _same_prompt_length(
    origin: Origin, generation: Generation, row: int, marks: list[int] | None, held: int
) -> int:
    """How many first tokens came from the inputs that the prompt has there."""
    if generation.embeddings is not None:
        # A token that was fed as an id cannot be compared with an embedding.
        fed_as_ids = np.flatnonzero(origin.ids.first(held) != UNKNOWN)
        length = int(fed_as_ids.min(initial=held))
    else:
        prompt = np.array(generation.ids[row].tolist(), np.int64)
        if _is_stand_in(prompt[:held]):
            return held
        length = agreeing_length(origin.ids.first(held), prompt)
    if marks is None:
        return length
    return min(length, agreeing_length(origin.marks.first(held), np.array(marks, np.int64)))


def _splits_images(generation: Generation, images: list[int], length: int, reused: int) -> bool:
    """Whether the call is given an image whose tokens are among the first `length`."""
    if not images or images[0] >= length or not further_inputs(generation.inputs):
        return False
    # A later turn may pass only its new images. A request that was matched passes all.
    has_whole_new_image = images[-1] >= length and not (length - 1 in images and length in images)
    return images[0] < reused or not has_whole_new_image


def usable_length(batch: TorchBatch, generation: Generation, held: int) -> int:
    """How many of the `held` tokens may stay, for the result that an empty cache would give."""
    if generation.has_only_new_tokens:
        return held
    origins = [origin.cut(held) for origin in batch.origins]
    if generation.has_other_encoder_input(batch.encoder_sample):
        return 0
    if generation.has_drafts or generation.adds_virtual_tokens():
        return 0  # The whole prompt is fed, whatever the cache holds.
    if READER.why_not_shareable(generation.model):
        return 0
    if generation.embeddings is None and generation.mask_length != generation.length:
        # Without a mask the whole input is fed too. That is right only if it is all new.
        fed = origins[0].ids.first(held)
        prompt = np.array(generation.ids[0].tolist(), np.int64)
        starts_again = fed[0] != UNKNOWN and agreeing_length(fed, prompt) == min(held, len(prompt))
        return 0 if starts_again or generation.model.config.is_encoder_decoder else held
    if len(generation.ids) != len(origins):
        return held  # The forward pass will say how to repeat the rows.

    if not keys_survive(READER.settings(generation.model), held, generation.length):
        return 0

    # The last token is always computed, for its logits.
    length = min(held, generation.length - 1)
    one_for_each_maker = {(id(x.maker), x.other_model): x for x in origins}
    for origin in one_for_each_maker.values():
        length = min(length, _same_model_length(origin, generation, held))
    images = placeholder_columns(generation.model.config, generation.ids)
    holds_images = bool(images) and images[0] < held
    if not holds_images:
        generation.renew_positions()
    elif images[-1] < held and not further_inputs(generation.inputs):
        generation.restore_positions(batch.position_offset)
    # The positions and token types of a held image need not be passed again.
    marks = [None] * len(origins) if holds_images else generation.marks()
    for row, origin in enumerate(origins):
        length = min(length, _same_prompt_length(origin, generation, row, marks[row], held))
    if _splits_images(generation, images, length, origins[0].reused):
        return 0
    if not can_continue(generation.model.config, length, generation.length):
        return 0
    if length == held:
        return held
    # An image must be fed with all of its tokens. And where the ids are unknown, a prompt that is
    # shorter than the cache shows that it is another one.
    has_images = not generation.model.config.is_encoder_decoder and further_inputs(
        generation.inputs
    )
    is_unknown = generation.embeddings is not None or UNKNOWN in origins[0].ids.first(length)
    if has_images or (is_unknown and generation.length < held):
        return 0
    return length
