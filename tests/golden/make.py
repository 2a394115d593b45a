"""The sequence in the golden files. Run this only to add the files of a new format version."""

import sys
from pathlib import Path

import kvx
import numpy as np

OPTIONS = {
    "key_format": ["int8", "float32", "q8_0", "bfloat16", "int4"],
    "value_format": ["q4_0", "fp8", "float16", "int8", "int4"],
    "value_scale": [None, 0.5, None, 0.03125, None],
    "head_dim": [32, 32, 32, 32, 12],
    "sparse": kvx.Sparse("dynamic"),
    "window": [None, 4, None, None, None],
    "sink_tokens": 1,
    "max_rollback": 2,
    "model_id": "golden/modèle",
}
TOKENS = list(range(100, 119))


def make_cache(**options):
    return kvx.Cache(5, 1, **OPTIONS, **options)


def make_sequence(cache):
    seq = cache.sequence()
    for layer, dim in enumerate(OPTIONS["head_dim"]):
        k, v = (np.arange(2 * 19 * 32).reshape(2, 19, 1, 32) * (37 + layer) % 101 - 50) / 16
        seq.append(layer, k[..., :dim].astype("f"), v[..., :dim].astype("f"))
    seq.write_importance(0, 0, np.arange(19.0)[:, None])
    return seq


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seq = make_sequence(make_cache(prefix_store=folder))
    seq.publish(TOKENS, salt="salt")
    seq.save(folder / "plain.safetensors", TOKENS)
    seq.keep([0, 1, 2, 5, 6, 18])
    seq.save(folder / "evicted.safetensors")
