"""store, copy_slots and accept_drafts, against loops written from their definitions."""

import itertools
import mmap

import ml_dtypes
import numpy as np
import pytest
import torch
from kvx import ops
from support.frameworks import as_jax, as_mlx

pytestmark = pytest.mark.conformance
DTYPES = ["f4", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "u1", "i1"]


def noise(seed, shape, dtype="u1"):
    *outer, last = shape
    size = (*outer, last * np.dtype(dtype).itemsize)
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype)


def same(a, b):
    return all(x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "index_type"), [(0, "i8"), (1, "i4"), (3000, "i8")])
def test_store(dtype, rows, index_type):
    qkv = noise(0, (rows, 8, 64), dtype)
    k, v = qkv[:, 4:6], qkv[::-1, 6:, :48]
    pools = [noise(1, (2000, 2, 64), dtype), noise(2, (48, 2, 2000), dtype).T]
    slots = np.random.default_rng(3).integers(-1, 2000, 2 * rows).astype(index_type)[::2]
    slots[5::7] = -1
    expected = [pool.copy() for pool in pools]
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[0][slot], expected[1][slot] = k[row], v[row]
    ops.store(k, v, *pools, slots)
    assert same(pools, expected)


@pytest.mark.cpu_only("it is about the CPU")
@pytest.mark.parametrize("width", [1024, 1001])
def test_copies_too_large_for_the_cpu_caches(width):
    rows, slots = noise(0, (2500, 1, width)), np.random.default_rng(1).permutation(5000)
    pools = noise(2, (2, 5000, 1, width))
    expected = pools.copy()
    expected[:, slots[:2500]] = expected[:, slots[2500:]] = rows
    ops.store(rows, rows, *pools, slots[:2500])
    ops.copy_slots(list(pools), slots[2500:], slots[:2500])
    assert same(pools, expected)


def test_store_into_torch_blocks_and_from_the_pool_itself():
    pools = torch.arange(2 * 3 * 4 * 2 * 5.0).reshape(2, 3, 4, 2, 5)
    before = pools.clone().flatten(1, 2)
    ops.store(pools[1, 0], pools[0, 0], pools[0], pools[1], [1, 2, 3, 9])
    assert torch.equal(pools.flatten(1, 2)[:, [1, 2, 3, 9]], before[[1, 0], :4])


@pytest.mark.parametrize("count", [0, 1, 40, 5000])
def test_copy_slots_reads_everything_before_it_writes(count):
    pools = [
        noise(0, (3000, 2, 64), "f4"),
        noise(1, (3100,), "f2"),
        noise(2, (7, 3000, 3)).swapaxes(0, 1),
    ]
    dst, src = np.random.default_rng(count).integers(0, min(3000, count + 5), (2, count))
    expected = [pool.copy() for pool in pools]
    for pool, result in zip(pools, expected, strict=True):
        for to, source in zip(dst, src, strict=True):
            result[to] = pool[source]
    ops.copy_slots([*pools, pools[0]], dst, src.astype("i4"))
    assert same(pools, expected)


@pytest.mark.cpu_only("it maps a file")
def test_the_last_slot_of_a_pool_over_4_gib(tmp_path):
    with (tmp_path / "pool").open("w+b") as file:
        file.truncate(5 << 30)
        pool = np.frombuffer(mmap.mmap(file.fileno(), 0), "f2").reshape(-1, 8, 128)
    last, x = len(pool) - 1, np.full((1, 8, 128), 3, "f2")
    ops.store(x, x, pool, pool, [last])
    ops.copy_slots([pool], [last - 1], [last])
    assert (pool[-2:] == 3).all() and not pool[last % (1 << 21)].any()
    blocks = pool.reshape(-1, 2, 8, 128)
    assert (ops.paged_attention(x[None], blocks, blocks, [[len(blocks) - 1]], [2]) == 3).all()


def test_the_documented_draft():
    pool = np.arange(12.0).reshape(1, 12, 1, 1)
    ops.accept_drafts([pool], [0, 3], [0, 2, 4], [10], rewind=5)
    assert pool.ravel().tolist() == [0, 1, 2, 3, 4, 5, 7, 9, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("paged", "layout", "separate", "remapped", "slotted"),
    list(itertools.product([False, True], ["NHD", "hnd"], *[[False, True]] * 3)),
)
def test_accept_drafts(paged, layout, separate, remapped, slotted):
    rng = np.random.default_rng(0)
    lengths, rewinds = np.array([20, 9, 24, 13], "i4"), np.array([3, 0, 2, 1][: 3 + slotted])
    remap, batch_slots = [2, 0, 3] if remapped else None, [3, 0, 2] if slotted else None
    offsets, indices = [1, 4, 4, 8], [99, 0, 2, 5, 4, 1, 1, 0]
    table = rng.permutation(24).reshape(4, 6)
    table[1, 3:] = table[3, 4:] = -1
    outer = (24, 4) if paged else (4, 24)
    pools = [noise(0, (*outer, 2, 8), "f2"), noise(1, (*outer, 3, 5), "i1")]

    def place(row, token):
        return (table[row, token // 4], token % 4) if paged else (row, token)

    expected = [pool.copy() for pool in pools]
    for i in range(3):
        row = remap[i] if remapped else i
        base = lengths[row] - 6 - (rewinds[batch_slots[i] if slotted else i] if separate else 0)
        for j, index in enumerate(indices[offsets[i] : offsets[i + 1]]):
            for pool, result in zip(pools, expected, strict=True):
                result[place(row, base + j)] = pool[place(row, base + index)]
    if layout == "hnd":
        pools, expected = ([x.swapaxes(1, 2).copy() for x in each] for each in (pools, expected))
    ops.accept_drafts(
        pools,
        offsets,
        indices,
        lengths,
        rewind=6,
        rewinds=rewinds if separate else None,
        slot_remap=remap,
        batch_slots=batch_slots,
        block_table=table if paged else None,
        layout=layout,
    )
    assert same(pools, expected)


ROWS = np.ones((2, 4, 3), "f")


def storing(slots, k=ROWS, v=ROWS):
    return lambda pool: ops.store(k, v, pool[0], pool[1], slots)


def accepting(offsets=(0, 1, 2), indices=(1, 2), lengths=(6, 6), **options):
    return lambda pool: ops.accept_drafts(
        [pool], offsets, indices, lengths, **{"rewind": 3, **options}
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (storing([0, 6]), IndexError, r"slots\[1\] is 6 but there are 6 slots"),
        (storing([0, -2]), IndexError, r"slots\[1\] is -2"),
        (storing([0]), ValueError, "slots has 1 entries but must have 2"),
        (storing([0.0, 1.0]), TypeError, "slots is float64 but must be int32 or int64"),
        (storing([0, 1], v=ROWS[:1]), ValueError, "k has 2 rows but v has 1"),
        (storing([0, 1], v=ROWS.astype("i2")), TypeError, "v is int16 but v_pool is float32"),
        (storing([0, 1], v=ROWS[:, :2]), ValueError, r"v_pool has shape \(6, 4, 3\) but v needs"),
        (lambda p: ops.copy_slots([p[0], p], [0, 2], [1, 0]), IndexError, r"dst\[1\] is 2"),
        (lambda p: ops.copy_slots([p], [0, 1], [1, -1]), IndexError, r"src\[1\] is -1"),
        (lambda p: ops.copy_slots([p], [0, 1], [1]), ValueError, "src has 1 entries"),
        (lambda p: ops.copy_slots(p, [0], [1]), TypeError, "must be a list of tensors"),
        (accepting(indices=[1, 3]), IndexError, r"indices\[1\] is 3 but there are 3 rewound"),
        (accepting(lengths=[6, 7]), IndexError, r"lengths\[1\] is 7"),
        (accepting(lengths=[6, 2]), ValueError, "request 1 rewinds by 3"),
        (accepting(lengths=[6]), ValueError, "cover only 1 sequences"),
        (accepting(offsets=[0, 1, 3]), ValueError, "offsets goes from 1 to 3"),
        (accepting(offsets=[0, 2, 1]), ValueError, "offsets goes from 2 to 1"),
        (accepting(rewind=0), ValueError, "accepts 1 tokens but rewinds by 0"),
        (accepting(rewinds=[0, -1]), ValueError, r"rewinds by 3 \+ -1"),
        (accepting(slot_remap=[0, 2]), IndexError, r"slot_remap\[1\] is 2"),
        (accepting(rewinds=[0], batch_slots=[0, 1]), IndexError, r"batch_slots\[1\] is 1"),
        (accepting(block_table=[[0], [2]]), IndexError, r"block_table\[1, 0\] is 2"),
        (accepting(block_table=[[0], [1, 1]]), TypeError, "rows of equal length"),
        (accepting(layout="NDH"), ValueError, "layout is 'NDH'"),
    ],
)
def test_everything_is_checked_before_anything_is_written(call, error, message):
    pool = noise(0, (2, 6, 4, 3), "f")
    before = pool.copy()
    with pytest.raises(error, match=message):
        call(pool)
    assert same([pool], [before])


@pytest.mark.cpu_only("those arrays are on the host")
@pytest.mark.parametrize("frozen", [as_mlx, as_jax, lambda x: np.broadcast_to(x, x.shape)])
def test_read_only_destinations_are_refused_by_name(frozen):
    pool = np.zeros((2, 6, 4, 3), "f")
    for name, call in {
        "v_pool": lambda: ops.store(ROWS, ROWS, pool[0], frozen(pool[1]), [0, 1]),
        r"pools\[1\]": lambda: ops.copy_slots([pool, frozen(pool)], [0], [1]),
        r"pools\[0\]": lambda: accepting()(frozen(pool)),
    }.items():
        with pytest.raises(ValueError, match=f"{name} is read-only, as all MLX and JAX arrays are"):
            call()
    assert not pool.any()
