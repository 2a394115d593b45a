"""Tells whether an encoder-decoder is still attending to the input that filled its cache."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

_SAMPLED_TOKENS = 16
_SAMPLED_FEATURES = 16
# An encoder that runs again on the same input may round differently, but not by this much.
_ROUNDING_SHARE = 0.02


class EncoderSample(NamedTuple):
    """A few values of an encoder's output. Each of them depends on all of the encoder's input."""

    source: weakref.ref[torch.Tensor]
    tokens: int
    values: torch.Tensor

    @classmethod
    def of(cls, states: torch.Tensor) -> EncoderSample:
        """Sample an output, [rows, tokens, features]."""
        tokens = states.shape[1]
        step = max(tokens // _SAMPLED_TOKENS, 1)
        values = states.detach()[:, ::step, ..., :_SAMPLED_FEATURES].flatten(1)
        return cls(weakref.ref(states), tokens, values.to("cpu", torch.float32, copy=True))

    def equals(self, other: EncoderSample) -> bool:
        """Whether the two outputs are surely the same."""
        return self.tokens == other.tokens and torch.equal(self.values, other.values)

    def has_rows_of(self, other: EncoderSample) -> bool:
        """Whether each of the other's rows is one of these, which may have been reordered."""
        if self.values.shape[1] != other.values.shape[1] or self.tokens != other.tokens:
            return False
        distances = torch.cdist(other.values, self.values).amin(1)
        return not (distances > _ROUNDING_SHARE * other.values.norm(dim=1)).any()


def follow_encoder(
    sample: EncoderSample | None, states: torch.Tensor | None, held: int
) -> EncoderSample | None:
    """The sample to keep after a forward pass that attends to `states`.

    Raises:
        ValueError: The `held` tokens were made for another input.
    """
    if states is None:
        return sample if held else None
    if sample is not None and held and sample.source() is states:
        return sample
    new = EncoderSample.of(states)
    if sample is not None and held and not sample.has_rows_of(new):
        raise ValueError(
            f"update: the cache holds {held} tokens for another input of the encoder. Call "
            "cache.reset() before each new input, such as the next window of audio."
        )
    return new
