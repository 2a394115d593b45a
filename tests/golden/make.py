"""The sequence in the golden files. Run this only to add the files of a new format version."""

import sys
from pathlib import Path

import kvx
import numpy as np

OPTIONS = {
    "key_format": ["int8", "float32", "q8_0", "bfloat16"],
    "value_format": ["q4_0", "fp8", "float16", "int8"],
    "value_scale": [None, 0.5, None, 0.03125],
    "window": [None, 4, None, None],
    "sink_tokens": 1,
    "max_rollback": 2,
    "model_id": "golden/modèle",
}
TOKENS = list(range(100, 119))


def make_cache(**options):
    return kvx.Cache(4, 1, 32, **OPTIONS, **options)


def make_sequence(cache):
    seq = cache.sequence()
    for layer in range(4):
        k, v = (np.arange(2 * 19 * 32).reshape(2, 19, 1, 32) * (37 + layer) % 101 - 50) / 16
        seq.append(layer, k.astype("f"), v.astype("f"))
    return seq


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seq = make_sequence(make_cache(prefix_store=folder))
    seq.publish(TOKENS, salt="salt")
    seq.save(folder / "plain.safetensors", TOKENS)
    seq.keep([0, 1, 2, 5, 6, 18])
    seq.save(folder / "evicted.safetensors")
