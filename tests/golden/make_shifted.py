"""The shifted sequence in the golden files. Run this only to add that of a new format version."""

import sys

import kvx
import numpy as np

METADATA = {"chat.version": "1", "chat.model": "golden/model", "chat.system": "Be brief."}


def make_cache():
    shift = [kvx.Rope([1.0, 0.25]), None]
    return kvx.Cache(2, 1, 8, window=4, sink_tokens=2, max_rollback=0, block_size=2, shift=shift)


def make_sequence(cache):
    seq = cache.sequence()
    seq._native.place_next_tokens([0, 1, 1000])
    for layer in range(2):
        rows = (np.arange(2 * 12 * 8).reshape(2, 12, 1, 8) * (37 + layer) % 101 - 50) / 16
        seq.append(layer, *rows.astype("f"))
    return seq


if __name__ == "__main__":
    make_sequence(make_cache()).save(sys.argv[1], metadata=METADATA)
