"""Makes the tests of kvx.ops, which pass numpy arrays, run on a GPU."""

import contextlib
import functools
import inspect

import kvx
import numpy as np

from support.capsules import GpuTensor, to_gpu

# These arguments may be on the host or on the GPU.
_INDICES = {"slots", "dst", "src", "offsets", "indices", "lengths", "block_table", "rewinds"}
_INDICES |= {"slot_remap", "batch_slots"}


def through_gpu(function, device):
    """Wraps an op to run with its indices on the GPU and then on the host, which must agree."""

    def attempt(given, moves_indices):
        """Runs the op on copies of its arguments. Returns its results and the pools' copies."""
        sent = {}
        for name, x in given.items():
            if name in _INDICES and moves_indices and x is not None:
                with contextlib.suppress(ValueError):
                    x = np.asarray(x, None if len(x) else np.int64)
            # kvx converts scales that are not float32 on the host, unless a store must write them.
            is_converted = name.endswith("_scale") and np.asarray(x).dtype != np.float32
            if is_converted and function.__name__ == "store":
                is_converted = np.ndim(x) < 2
            stays = is_converted or (name in _INDICES and not moves_indices)
            sent[name] = x if stays else to_gpu(x, device)
        # Otherwise most ops on Metal would run on the CPU, in the same memory.
        with kvx.metal.no_wait():
            result = function(**sent)
        getattr(kvx, device).synchronize()
        parts = result if isinstance(result, tuple) else () if result is None else (result,)
        outputs = [np.asarray(x) if isinstance(x, kvx.Array) else x for x in parts]
        pools = {name: x for name, x in sent.items() if "pool" in name or name.endswith("_scale")}
        return outputs, pools

    def written(given, sent):
        """Yields each of the test's pools with what the op made of its copy."""
        for name, own in sent.items():
            pairs = (
                zip(given[name], own, strict=True)
                if isinstance(own, list)
                else [(given[name], own)]
            )
            yield from ((pool, copy.host) for pool, copy in pairs if isinstance(copy, GpuTensor))

    @functools.wraps(function)
    def call(*arguments, **options):
        given = inspect.signature(function).bind(*arguments, **options).arguments
        first = next(x for name, x in given.items() if "pool" in name or name in ("outs", "x"))
        if not isinstance(to_gpu(first, device), GpuTensor | list):
            return function(*arguments, **options)
        try:
            with_gpu_indices = attempt(given, True)
        except (IndexError, TypeError, ValueError):
            with_gpu_indices = None
        try:
            outputs, pools = attempt(given, False)
        except (IndexError, TypeError, ValueError):
            assert with_gpu_indices is None
            raise
        for own, other in zip(outputs, with_gpu_indices[0], strict=True):
            np.testing.assert_allclose(own, other, rtol=2e-5, atol=2e-5)
        # Which of several rows for one slot wins is settled only for indices on the host.
        targets = [x for x in given.get("slots", given.get("dst", ())) if x >= 0]
        pairs = zip(written(given, pools), written(given, with_gpu_indices[1]), strict=True)
        for (pool, own), (_, other) in list(pairs):
            assert len(set(targets)) < len(targets) or own.tobytes() == other.tobytes()
            if pool.tobytes() != own.tobytes():  # Scales that are only read may be read-only.
                pool[...] = own
        return None if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call
