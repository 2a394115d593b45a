"""The sequence in the golden files of kv4. Run this only to add those of a new format version."""

import sys
from pathlib import Path

import kvx
import numpy as np

TOKENS = list(range(100, 170))


def make_cache(**options):
    formats = {"key_format": "kv4", "value_format": ["kv4", "int8"]}
    return kvx.Cache(2, 1, 32, exact_tokens=(1, 2), model_id="golden/kv4", **formats, **options)


def make_tensors(layer):
    q, k, v = (np.arange(3 * 70 * 32).reshape(3, 70, 1, 32) * (37 + layer) % 101 - 40).astype(
        "f"
    ) / 16
    k[..., 3] *= 16
    q[..., 3] /= 16
    return q, k, v


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seq = make_cache(prefix_store=folder).sequence()
    for layer in range(2):
        q, k, v = make_tensors(layer)
        seq.attend(layer, q, k=k, v=v)
    seq.publish(TOKENS)
    seq.save(folder / "snapshot.safetensors", TOKENS)
    np.save(folder / "values.npy", [seq.read(layer) for layer in range(2)])
