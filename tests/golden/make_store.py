"""The golden store of version 2 with kv4 and a mark. Run this only to add that of a new version."""

import shutil
import sys
from pathlib import Path

import kvx
import numpy as np
from golden import make, make_kv4

# These give cohorts of 16 tokens, and of 32.
BLOCK_SIZES = 16, 32


def write(folder):
    for block_size in BLOCK_SIZES:
        seq = make_kv4.make_cache(prefix_store=folder, block_size=block_size).sequence()
        for layer in range(2):
            q, k, v = make_kv4.make_tensors(layer)
            seq.attend(layer, q, k=k, v=v)
        seq.publish(make_kv4.TOKENS)
        if block_size == 16:
            seq.save(folder / "cohorts-16.safetensors")
            np.save(folder / "values-16.npy", [seq.read(layer) for layer in range(2)])

    # Deleting leaves a mark only where there are chunks of version 1.
    old = shutil.copytree(Path(__file__).parent / "1/kvx-chunks-1", folder / "kvx-chunks-1")
    kvx.PrefixStore(folder).delete(model_id=make.OPTIONS["model_id"], salt="salt")
    shutil.rmtree(old)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
