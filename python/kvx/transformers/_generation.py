"""Makes a filled cache fit the prompt that `generate` is about to run.

transformers takes whatever a cache holds for the prompt's first tokens, without looking. Here the
cache gives up the tokens for which that is wrong, and `generate` then computes them again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .._adapter.calls import running_methods
from .._adapter.fed_ids import UNKNOWN, Ids, agreeing_length
from .._adapter.origin import Origin
from .._adapter.rope import keys_survive
from ._calls import further_inputs, per_token_doubts
from ._continuing import can_continue
from ._encoder import EncoderSample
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

    @classmethod
    def running(cls) -> Generation | None:
        """The call that is taking a cache, or None if the caller is not transformers' own."""
        frame = next(running_methods(("generate",)), None)
        variables = {} if frame is None else frame.f_locals
        if not {"input_ids", "model_kwargs", "generation_mode"} <= variables.keys():
            return None
        model = variables["self"]
        inputs = variables["model_kwargs"]
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        mask = inputs.get(f"{prefix}attention_mask")
        if mask is None:
            # A mask without padding is dropped, and only its length is kept.
            mask_length = getattr(variables["generation_config"], "_mask_length", None)
        else:
            mask_length = mask.shape[-1]
        has_drafts = variables["generation_mode"].value == "assisted_generation"
        return cls(model, variables["input_ids"], inputs, has_drafts, mask_length)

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

    def adds_virtual_tokens(self) -> bool:
        """Whether PEFT's prompt tuning, or its kin, prepares the model's inputs."""
        owner = getattr(self.model.prepare_inputs_for_generation, "__self__", None)
        return getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", False)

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
    if maker.confirmed_by(model) is None and _has_changed_part(origin, model):
        return 0
    condition = READER.call_condition(model)
    if origin.other_model is None:
        return held if condition is None else 0
    # A conversation may go on with the adapters that its earlier calls chose.
    if origin.other_model == (0, condition):
        return held
    return 0


def _has_changed_part(origin: Origin, model: Any) -> bool:
    """False if only a part of the model ran before, such as its base, and that is as it was."""
    assert origin.maker is not None
    part = origin.maker.reference()
    if part is None or part is model or not READER.contains(model, part):
        return True
    return origin.maker.confirmed_by(part) is None


def _same_prompt_length(origin: Origin, generation: Generation, row: int, held: int) -> int:
    """How many first tokens came from the inputs that the prompt has there."""
    length = held
    if generation.embeddings is None:
        prompt = np.array(generation.ids[row].tolist(), np.int64)
        if not _is_stand_in(prompt[:held]):
            length = agreeing_length(origin.ids.first(held), prompt)
    scope = origin.scope
    if scope is None or origin.reused == 0:
        return length
    if scope.salt or origin.other_inputs is not None:
        return length
    # The reused tokens were made from ids alone.
    if generation.embeddings is not None:
        return 0
    doubts = per_token_doubts(generation.model, generation.inputs, 0, generation.length)
    return min([length, *(doubt.position for doubt in doubts)])


def usable_length(batch: TorchBatch, generation: Generation, held: int) -> int:
    """How many of the `held` tokens may stay, for the result that an empty cache would give."""
    if generation.has_only_new_tokens:
        return held
    origins = [origin.cut(held) for origin in batch.origins]
    if generation.has_other_encoder_input(batch.encoder_sample):
        return 0
    if generation.has_drafts or generation.adds_virtual_tokens():
        return 0  # The whole prompt is fed, whatever the cache holds.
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
    for row, origin in enumerate(origins):
        length = min(length, _same_prompt_length(origin, generation, row, held))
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
