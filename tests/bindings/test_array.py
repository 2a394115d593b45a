"""kvx.Array against numpy, on the device under test."""

import copy
import pickle

import kvx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.paths import TESTS

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.conformance

EXTENSIONS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex128"]
DTYPES += EXTENSIONS


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def counting(shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)) % 13).astype(numpy_dtype(dtype)).reshape(shape)


def assert_same(array, expected, device):
    assert isinstance(array, kvx.Array) and array.device == device
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype.name)
    for name in "ndim", "size", "itemsize", "nbytes":
        assert getattr(array, name) == getattr(expected, name)
    assert np.asarray(array).tobytes() == expected.tobytes()
    assert array.tolist() == expected.tolist()


def shapes_of_size(size):
    if size == 0:
        return st.sampled_from([(0,), (2, 0), (0, 3, 1)])
    factors = [n for n in range(1, size + 1) if size % n == 0]
    pairs = [(a, b) for a in factors for b in factors if size % (a * b) == 0]
    return st.sampled_from([(-1,), *((a, -1, b) for a, b in pairs)])


def views(x):
    """Functions that give a view of either library's array, where numpy's does."""
    index = hnp.basic_indices(x.shape, allow_newaxis=True).map(lambda i: lambda a: a[i])
    order = st.permutations(range(x.ndim)).map(lambda axes: lambda a: a.transpose(axes))
    shape = shapes_of_size(x.size).map(lambda sizes: lambda a: a.reshape(*sizes))
    return index | order | shape | st.just(lambda a: a.T)


def check_history(data, device):
    dtype = data.draw(st.sampled_from(DTYPES))
    base = counting(data.draw(hnp.array_shapes(min_dims=0, max_dims=4, max_side=5)), dtype)
    own_base = kvx.asarray(base, device=device).copy()
    x, array = base, own_base
    for _ in range(data.draw(st.integers(1, 4))):
        view = data.draw(views(x))
        if not isinstance(view(x), np.ndarray):  # numpy gives a scalar, which is no view.
            assert_same(view(array), np.asarray(view(x)), device)
            break
        x, array = view(x), view(array)
        assert_same(array, x, device)
        for size, stride, own_stride in zip(x.shape, x.strides, array.strides, strict=True):
            assert stride == own_stride or size == 1 or x.size == 0

    assert_same(array.copy(), x, device)
    assert_same(pickle.loads(pickle.dumps(array)), x, device)
    target = data.draw(st.sampled_from(DTYPES))
    if dtype != "complex128":
        assert_same(array.astype(target), x.astype("f8").astype(numpy_dtype(target)), device)
    if x.ndim:
        assert [row.tolist() for row in array] == x.tolist() and len(array) == len(x)
    if x.ndim and x.size:
        picks = data.draw(hnp.integer_array_indices(x.shape))
        assert_same(array[picks], x[picks], device)
        assert array.item(x.size - 1) == x.item(x.size - 1)

    # A write reaches the first array exactly if numpy's does.
    x[...] = array[...] = 1
    assert_same(own_base, base, device)


def test_indexing_and_conversions_are_numpys(device):
    examples = 400 if device == "cpu" else 60

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def check(data):
        check_history(data, device)

    check()


@pytest.mark.parametrize("name", EXTENSIONS)
def test_casts_round_as_ml_dtypes_does(name):
    dtype = numpy_dtype(name)
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = codes.astype("f")
        np.testing.assert_array_equal(kvx.asarray(codes).astype("float32"), exact)
        ties = np.r_[exact[:-1] / 2 + exact[1:] / 2, 464, 61440, 3.4e38, np.inf].astype("f")
        values = np.r_[exact, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)]
        expected = values.astype(dtype).astype("f")
    cast = np.asarray(kvx.asarray(values, name)).astype("f")
    np.testing.assert_array_equal(cast, expected)
    assert np.array_equal(np.signbit(cast[cast == 0]), np.signbit(expected[cast == 0]))


def test_masks_lists_and_assignments(device):
    x = counting((4, 3))
    array = kvx.asarray(x, device=device).copy()
    for index in x > 5, [2, 0], (slice(1, None), [0, 2]), True:
        assert_same(array[index], x[index], device)
        x[index] = array[index] = -x[index]
        assert_same(array, x, device)
    array[kvx.asarray([3]), ::-1] = x[[3], ::-1] = [7, 8, 9]
    array[1:] = array[:-1]
    x[1:] = x[:-1]
    assert_same(array, x, device)
    assert_same(array.swapaxes(0, -1), x.T, device)


def test_new_arrays(device):
    assert_same(kvx.zeros((2, 3), device=device), np.zeros((2, 3), "f"), device)
    assert_same(kvx.zeros(0, int, device), np.zeros(0, int), device)
    assert_same(kvx.asarray([[1, 2]], device=device), np.array([[1, 2]]), device)
    assert_same(kvx.asarray(2.5, " BF16 ", device), np.array(2.5, ml_dtypes.bfloat16), device)
    seq, out = kvx.Cache(1, 1, 8).sequence(), kvx.empty([2, 3, 1, 8], np.float16, device)
    tokens = kvx.asarray(np.ones((3, 1, 8), "f"), device=device)
    seq.attend(0, tokens, k=tokens, v=tokens, out=out[1])
    assert_same(out[1], np.ones((3, 1, 8), "f2"), device)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("fp8", "float8_e4m3fn"),
        ("f16", "float16"),
        ("f", "float32"),
        ("INT8", "int8"),
        (float, "float64"),
        (bool, "bool"),
        (np.dtype("u2"), "uint16"),
        (ml_dtypes.float8_e5m2, "float8_e5m2"),
    ],
)
def test_dtypes_as_people_write_them(spelling, name):
    assert kvx.zeros(1, spelling).dtype == name


def test_an_element_acts_as_its_number(device):
    array = kvx.asarray([0, 3], device=device)
    assert (int(array[1]), float(array[1]), "abcd"[array[1]], array[1].item()) == (3, 3.0, "d", 3)
    assert array[1] == 3 and array[1] != 2 and not array[0] and list(array) == [0, 3]
    assert 3 in array and 4 not in array
    assert {*array, *array} == {0, 3} and max(array) == 3 and f"{array[1]:02d}" == "03"


def test_what_the_first_release_allowed_still_holds():
    array, empty = kvx.from_dlpack(np.zeros(1, "f")), kvx.from_dlpack(np.zeros((0, 2), "f"))
    assert array and empty and {array: 1}[array] and array != empty
    assert type(array.dtype) is str and memoryview(array).tolist() == [0]


def test_repr(device):
    assert repr(kvx.asarray([[1.5, 2], [3, 4]], "fp8", device)) == (
        f"kvx.Array([[1.5, 2. ],\n           [3. , 4. ]], dtype=float8_e4m3fn, device={device})"
    )
    assert repr(kvx.asarray(np.arange(2000), device=device)) == (
        "kvx.Array([   0,    1,    2, ..., 1997, 1998, 1999], "
        f"shape=(2000,), dtype=int64, device={device})"
    )


def test_copies_are_independent_and_asarray_shares():
    x = np.zeros(3, "f")
    array = kvx.asarray(x)
    copies = [copy.copy(array), copy.deepcopy(array), array.astype("f")]
    x[0] = 1
    assert array.tolist() == [1, 0, 0] and array.astype("f", copy=False) is array
    assert [own.tolist() for own in copies] == [[0, 0, 0]] * 3


def test_a_pickle_of_version_1_opens():
    array = pickle.loads((TESTS / "golden/array-1/array.pickle").read_bytes())
    assert (array.dtype, array.tolist()) == ("bfloat16", [[0, 1.5], [-2, 448]])


def test_stored_tokens_stay_read_only_through_views():
    seq = kvx.Cache(1, 1, 8, device="cpu").sequence()
    seq.append(0, *np.ones((2, 4, 1, 8), "f"))
    keys = seq.view(0)[0]
    for view in keys[1:], keys.T, keys.reshape(-1):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 2
    keys.copy()[0] = 2
    assert 2 not in keys


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[2], IndexError, "index 2 is out of bounds"),
        (lambda a: a[0, 0, 0], IndexError, "too many indices"),
        (lambda a: a[1.0], IndexError, "only integers"),
        (lambda a: a[(None,) * 15], ValueError, "17 axes"),
        (lambda a: a.reshape(4), ValueError, "cannot reshape"),
        (lambda a: a.transpose(0, 0), ValueError, "repeated axis"),
        (lambda a: a.item(), ValueError, "size 1"),
        (lambda a: len(a[0, 0]), TypeError, "no length"),
        (lambda a: float(a), TypeError, "is no number"),
        (lambda a: a[a == 1], TypeError, "numpy.asarray"),
        (lambda a: a + 1, TypeError, "unsupported operand"),
        (lambda a: a.astype("q8_0"), TypeError, "astype: dtype is 'q8_0'. Choose one of bool"),
        (lambda a: a.astype(object), TypeError, "Choose one of"),
        (lambda _: kvx.asarray(["a"]), TypeError, "numbers in lists"),
        (lambda _: kvx.asarray([300], "int8"), OverflowError, "300"),
        (lambda _: kvx.asarray(None), TypeError, "x is None"),
        (lambda _: kvx.zeros((2, -1)), ValueError, "no size can be negative"),
        (lambda _: kvx.zeros(2.0), TypeError, "must be an integer"),
        (lambda _: kvx.zeros((2**40, 2**40)), ValueError, "impossible shape"),
        (lambda _: kvx.empty(2**60), MemoryError, None),
        (lambda _: kvx.empty(1, device="tpu"), ValueError, "tpu"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(kvx.zeros((2, 3)))
