"""The caches in the golden snapshots of version 2. Run this only to add those of a new version."""

import sys
from pathlib import Path

import kvx
import mlx.core as mx
import numpy as np
import torch
from support import tiny_mlx, tiny_models

MODEL_ID = "golden/states"


def numbers(*shape):
    return (np.arange(np.prod(shape)) * 37 % 101 - 40).reshape(shape).astype("f") / 16


def write(folder):
    model = tiny_models.tiny("qwen3_5_text")
    cache = kvx.transformers.Cache(model.config, model_id=MODEL_ID)
    cache.layers[0].update_conv_state(torch.tensor(numbers(1, 96, 4)))
    cache.layers[0].update_recurrent_state(torch.tensor(numbers(1, 2, 16, 16)))
    cache.layers[1].update(*torch.tensor(numbers(2, 1, 2, 3, 32)))
    kvx.transformers.save(model, cache, folder / "transformers.safetensors")

    model = tiny_mlx.tiny("lfm2")
    cache = kvx.mlx_lm.make_prompt_cache(model, model_id=MODEL_ID, device="cpu")
    cache[0][0] = mx.array(numbers(1, 2, 64))
    cache[1].update_and_fetch(*mx.array(numbers(2, 1, 2, 3, 16)))
    kvx.mlx_lm.save(model, cache, folder / "mlx_lm.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
