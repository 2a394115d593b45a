"""A short program that launches CUDA's kernels in each of their shapes, and checks the results.

compute-sanitizer runs it on a GPU, and the emulator runs it with each barrier left out.
"""

import kvx
import numpy as np

from support import caches, model


def general_kernels():
    sparse = kvx.Sparse(pick_tokens=64, local_tokens=0)
    cache, seq = caches.filled(1200, device="cuda", sparse=sparse)
    for queries in 2, 20:
        model.check_attend(cache, seq, 0, model.normal(1, queries, 4, 32))
    for tokens in 100, 200, 300:  # so that each stage of the pipeline is the last
        short = caches.filled(tokens, device="cuda", format="int8")  # no stray byte is NaN
        model.check_attend(*short, 0, model.normal(1, 1, 16, 32))
    twin = caches.filled(1200, sparse=sparse)[1]
    for own in seq, twin:
        own.attend(0, model.normal(1, 1, 4, 32))
    np.testing.assert_array_equal(seq.chosen_blocks(0), twin.chosen_blocks(0))


def tuned_kernels(formats=("int8", "bfloat16", "kv4"), dims=(64,)):
    for format in formats:
        for dim in dims:
            options = {"device": "cuda", "format": format}
            mask = model.normal(2, 8, 1, 500)
            decoded = caches.filled(900, 1, dim, precision="exact", **options)
            model.check_attend(*decoded, 0, model.normal(1, 1, 8, dim), mask=mask)
            prefilled = caches.filled(260, 1, dim, precision="fast", **options)
            model.check_fast_attend(
                *prefilled, 0, model.normal(1, 17, 8, dim), mask=mask[..., :150]
            )


def edits():
    centred = [caches.filled(70, device=name, format="kv4")[1] for name in ("cuda", "cpu")]
    for own in centred:
        own.write(0, 32, *model.normal(2, 2, 1, 2, 32))  # a loose row, which its neighbour replaces
        own.keep(range(1, 70))
    assert model.contents(centred[0], 1) == model.contents(centred[1], 1)
    pool = kvx.from_dlpack(x := model.normal(0, 1, 9, 7, 64)).to("cuda")
    kvx.ops.accept_drafts([pool], [0, 9], range(8, -1, -1), [9], rewind=9)
    np.testing.assert_array_equal(pool, x[:, ::-1])


if __name__ == "__main__":
    general_kernels()
    tuned_kernels(["float16", "bfloat16", "int8", "fp8", "int4", "kv4"], [64, 128, 256])
    edits()
