"""A whole mlx-lm model with kvx's cache and with its own, run by mlx-lm's own loop."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from ..mlx_lm._stock import flatten  # first, as it explains a missing extra

# isort: split
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.models import llama

from .case import MeasurementError, allowed_error

# That of Llama 3.2 1B.
SHAPE: Mapping[str, int] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
STEPS_PER_TURN = 16


def random_model() -> Any:
    """A Llama of that shape with 4-bit weights, which needs no download."""
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs("llama", rms_norm_eps=1e-5, rope_theta=5e5, **SHAPE))
    for layer in model.layers:
        # Otherwise all tokens would weigh the same, and a wrong attention would pass the check.
        layer.self_attn.q_proj.weight *= 4
    model.set_dtype(mx.float16)
    nn.quantize(model, bits=4)
    mx.eval(model.parameters())
    return model


class Generation:
    """One cache's answer to a prompt of random tokens. Making it reads the prompt.

    Attributes:
        first_seconds: The time to the first token.
        first_scores: That token's log probabilities, less their mean.
    """

    def __init__(self, model: Any, cache: list[Any], tokens: int, kv_bits: int | None) -> None:
        self._cache = cache
        prompt = mx.array(np.random.default_rng(0).integers(0, 256, tokens))
        self._steps = generate_step(
            prompt, model, max_tokens=-1, prompt_cache=cache, kv_bits=kv_bits, quantized_kv_start=0
        )
        start = time.perf_counter()
        _, scores = next(self._steps)
        self.first_seconds = time.perf_counter() - start
        mx.synchronize(generation_stream)
        self.first_scores = np.array(scores.astype(mx.float32), np.float64)
        self.first_scores -= self.first_scores.mean()

    def take_turn(self) -> None:
        for _ in range(STEPS_PER_TURN):
            next(self._steps)
        # mlx-lm has started one more step, which would run in the next contender's time.
        mx.synchronize(generation_stream)

    def cache_bytes(self) -> int:
        return sum(layer.nbytes for layer in flatten(self._cache))

    def error_against(self, reference: Generation) -> float:
        difference = self.first_scores - reference.first_scores
        return float(np.linalg.norm(difference) / np.linalg.norm(reference.first_scores))

    def check(self, name: str, reference: Generation, bits: float) -> None:
        """Raise MeasurementError if storing values in so many bits cannot explain the scores."""
        error = self.error_against(reference)
        # A model sums in 16 bits, and each layer adds to the error of those before it.
        if not error < 2 * allowed_error(min(bits, 8)):  # NaN fails too
            raise MeasurementError(
                f"with {name}, the model's scores are off by {error:.2g} of those with mlx-lm's "
                "own cache. Run kvx check."
            )
