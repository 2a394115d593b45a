"""A write reaches the caller's own tensor, or the call is refused."""

import kvx
import numpy as np
import pytest
import torch
from support.caches import filled
from support.cuda_tensors import sent
from support.model import normal


class Producer:
    """A framework that kvx does not know, and that passes every option on."""

    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)


class CopiesUnlessForbidden(Producer):
    def __dlpack__(self, copy=True, **options):
        return self.x.__dlpack__(copy=copy, **options)


class Legacy(Producer):
    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


class RejectsTheCopyOption(Producer):
    def __dlpack__(self, **options):
        if "copy" in options:
            raise NotImplementedError
        return self.x.__dlpack__(**options)


class ExportsOnce(Producer):
    def __dlpack__(self, **options):
        return vars(self).pop("x").__dlpack__(**options)


class MustCopy(Producer):
    """It keeps its copy, so only its refusal tells."""

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("no export without a copy")
        return vars(self).setdefault("copy", self.x.copy()).__dlpack__(**options)


class FlagsItsCopy(Producer):
    """It exports only once, so only the flag tells."""

    def __dlpack__(self, copy=None, **options):
        return vars(self).pop("x").__dlpack__(copy=True, **options)


class LegacyCopies(Producer):
    def __dlpack__(self, stream=None):
        return self.x.copy().__dlpack__()


class CopyingSubclass(np.ndarray):
    def __dlpack__(self, **_):
        return np.array(self).__dlpack__()


def reversed_array(x):
    return kvx.from_dlpack(x[:, :, ::-1])


def negated(x):
    return torch.complex(*[torch.from_numpy(-x)] * 2).conj().imag


def negated_row_major(x):
    return torch._neg_view(torch.from_numpy(x))


SHARING = [Producer, CopiesUnlessForbidden, Legacy, RejectsTheCopyOption, ExportsOnce]
SHARING += [lambda x: kvx.from_dlpack(CopiesUnlessForbidden(x))]
SHARING += [lambda x: Producer(reversed_array(x))]
SHARING += [lambda x: torch.nn.Parameter(torch.from_numpy(x))]
COPYING = {
    "refusal": MustCopy,
    "flag": FlagsItsCopy,
    "legacy": LegacyCopies,
    "subclass": lambda x: x.view(CopyingSubclass),
    "capsule": lambda x: x.__dlpack__(max_version=(1, 0), copy=True),
    "wrapped": lambda x: kvx.from_dlpack(MustCopy(x)),
    "kvx's legacy export": lambda x: Legacy(reversed_array(x)),
    "negated": negated,
    "negated row-major": negated_row_major,
    "wrapped negated": lambda x: kvx.from_dlpack(negated(x)),
}
ONES = np.ones((2, 2, 32), np.float32)
POOL = np.ones((1, 2, 2, 32), np.float32)


def attend(out, **options):
    seq = kvx.Cache(1, 2, 32).sequence()
    seq.attend(0, ONES, k=ONES, v=ONES, out=out, **options)


def attend_in_queue(out):
    with kvx.Queue() as queue:
        attend(out, queue=queue)


def attend_in_batch(out):
    cache = kvx.Cache(1, 2, 32)
    cache.batch([cache.sequence()]).attend(0, POOL, k=POOL, v=POOL, out=out)


# Each call turns the `destination` of that shape into ones.
WRITERS = {
    "attend": (attend, ONES.shape),
    "queue": (attend_in_queue, ONES.shape),
    "batch": (attend_in_batch, POOL.shape),
    "paged_attention": (
        lambda out: kvx.ops.paged_attention(POOL, POOL, POOL, [[0]], [2], out=out),
        POOL.shape,
    ),
    "k_pool": (lambda pool: kvx.ops.store(ONES, ONES, pool, ONES.copy(), [0, 1]), ONES.shape),
    "v_pool": (lambda pool: kvx.ops.store(ONES, ONES, ONES.copy(), pool, [0, 1]), ONES.shape),
    "copy_slots": (lambda pool: kvx.ops.copy_slots([pool], [0], [1]), ONES.shape),
    "accept_drafts": (
        lambda pool: kvx.ops.accept_drafts([pool], [0, 1], [1], [2], rewind=2),
        POOL.shape,
    ),
}


def destination(shape):
    x = ONES.copy()
    x[0] = 0
    return x.reshape(shape)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("wrap", SHARING)
def test_a_producer_that_can_share_gets_the_write(writer, wrap):
    write, shape = WRITERS[writer]
    write(wrap(x := destination(shape)))
    assert (x == 1).all()


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("producer", COPYING)
def test_a_copy_is_refused_as_a_destination(writer, producer):
    write, shape = WRITERS[writer]
    with pytest.raises(ValueError, match=r"(out|pool|pools\[0\]) reaches kvx only as a copy"):
        write(COPYING[producer](destination(shape)))


@pytest.mark.parametrize("wrap", [MustCopy, FlagsItsCopy, LegacyCopies, negated])
def test_a_copy_still_serves_as_an_input(wrap):
    _, seq = filled(5)
    q = normal(1, 2, 2, 32)
    for given in wrap(q), kvx.from_dlpack(wrap(q)):
        assert np.array_equal(np.asarray(seq.attend(0, given)), seq.attend(0, q))


def test_a_copy_that_the_caller_asked_for_is_a_destination():
    out = kvx.from_dlpack(destination(ONES.shape).__dlpack__(max_version=(1, 0), copy=True))
    attend(out)
    assert (np.asarray(out) == 1).all()


@pytest.mark.parametrize("out", [ONES.tolist(), memoryview(ONES.copy()), bytearray(512)])
def test_lists_and_buffers_are_not_converted(out):
    with pytest.raises(TypeError, match="out is of type"):
        attend(out)


class CopiesOnTheGpu(FlagsItsCopy):
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["q", "k", "out", "lse"])
def test_a_plan_refuses_a_copy_of_any_tensor(name):
    cache, seq = filled(5, device="cuda")
    plan = kvx.cuda.Plan(cache.batch([seq]), query_heads=2, max_tokens=20, queries=2)
    plan.advance()
    tensors = {own: sent(POOL) for own in ("q", "k", "v", "out")} | {"lse": sent(POOL[..., 0])}
    tensors[name] = CopiesOnTheGpu(tensors[name])
    with pytest.raises(ValueError, match=f"run: {name} reaches kvx only as a copy"):
        plan.run(0, **tensors)


@pytest.mark.cuda
def test_numpy_gets_no_copy_of_a_gpus_array_if_it_forbids_one():
    with pytest.raises(ValueError, match="reaches numpy only as a copy"):
        np.asarray(sent(ONES), copy=False)
