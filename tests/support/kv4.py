"""kv4's bytes, decoded in float64 from the description in docs/storage-formats.md."""

import numpy as np


def balance(steps):
    """Returns the factors for a frame's signed bytes. In an octave, they rise in equal steps."""
    octave, eighths = np.divmod(steps.astype(np.int64), 8)
    return 2.0**octave * (1 + eighths / 8)


def decode(plane, frame, dim, members, of_values):
    """Returns [slots, heads, dim], still balanced and rotated, and whether each row is loose.

    `plane` has bytes as [slots, heads, share], and `frame` int8 as [heads, 2, dim].
    """
    slots, heads, share = plane.shape
    slabs = -(-dim // 32)
    records = plane.reshape(-1, heads, members * share)
    sizes = np.cumsum([16 * slabs * members, 2 * members, members])
    pairs, scales, multiples, centres = np.split(records, sizes, axis=2)
    if of_values:  # [slab][member / 4][channel][member % 4]
        pairs = pairs.reshape(-1, heads, slabs, members // 4, 16, 4).transpose(0, 1, 3, 5, 2, 4)
    else:  # [slab][channel / 4][member][channel % 4]
        pairs = pairs.reshape(-1, heads, slabs, 4, members, 4).transpose(0, 1, 4, 2, 3, 5)
    pairs = pairs.reshape(-1, heads, members, slabs, 16)
    codes = np.concatenate([pairs & 15, pairs >> 4], -1).reshape(-1, heads, members, 32 * slabs)

    scales = scales.copy().view("<u2").astype(np.int64)[..., None]
    is_loose, exponent, count = scales >> 15 == 1, scales >> 9 & 63, scales & 511
    unit = np.where(exponent == 63, np.nan, 2.0 ** (exponent - 42))
    centres = np.where(is_loose, frame[:, None, 1], centres.view("i1")[:, :, None, :dim])
    multiples = multiples.view("i1").astype(np.float64)[..., None]
    rows = unit * ((codes[..., :dim] - 7.5) * count + 4 * multiples * centres)
    return rows.swapaxes(1, 2).reshape(slots, heads, dim), is_loose.swapaxes(1, 2).reshape(
        slots, heads
    )


def poison(plane, is_free, members):
    """Makes the scales of the free slots NaN."""
    _, heads, share = plane.shape
    records = plane.reshape(-1, heads, members * share)
    slabs = (share - 3) * members // (16 * members + 32)
    scales = records[..., 16 * slabs * members :][..., : 2 * members]
    where = is_free.reshape(-1, 1, members).repeat(2, axis=2)
    scales[np.broadcast_to(where, scales.shape)] = 0x7F
