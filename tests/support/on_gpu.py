"""Makes a conformance test, which is written for the CPU and numpy, run on a GPU."""

import functools

import kvx

from support import ops_on_gpu
from support.capsules import GpuTensor, from_gpu, to_gpu


def _through_gpu(method, device):
    """Wraps a method so that its numpy arguments go to the GPU, and its results come back."""

    @functools.wraps(method)
    def call(self, *arguments, out=None, **options):
        sent = [to_gpu(x, device) for x in arguments]
        named = {name: x if name == "counts" else to_gpu(x, device) for name, x in options.items()}
        if out is not None:
            # A queued call fills `out` later, so it stays on the host.
            named["out"] = out if options.get("queue") else to_gpu(out, device)
        if options.get("queue") and device == "cuda" and method.__name__ == "attend":
            sent[1] = arguments[1]  # With q on the host, the results are there too.
        try:
            result = method(self, *sent, **named)
        except kvx.DeviceError as error:
            if "must be on cpu" not in str(error):
                raise
            return method(self, *arguments, **options)  # The test also has a CPU cache.
        if method.__name__ != "attend":
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        if isinstance(named.get("out"), GpuTensor):
            out[...], results[0] = results[0].host, out
        if any(isinstance(q, GpuTensor) for q in (*sent[1:], named.get("q"))):
            results = [from_gpu(x, device) if isinstance(x, kvx.Array) else x for x in results]
        return tuple(results) if isinstance(result, tuple) else results[0]

    return call


def _in_changing_streams(method):
    """Wraps a method to run in another CUDA stream each time, so that a missing wait shows."""
    from support import cuda_driver

    @functools.wraps(method)
    def call(*arguments, **options):
        with kvx.cuda.stream(cuda_driver.next_stream()):
            return method(*arguments, **options)

    return call


def install(monkeypatch, device):
    """Makes `device` the default for one test, and wraps the calls that take tensors."""
    monkeypatch.setitem(kvx.Cache.__init__.__kwdefaults__, "device", device)
    for owner in kvx.Sequence, kvx.Batch:
        for name in "append", "attend", "write", "write_codes":
            if hasattr(owner, name):
                monkeypatch.setattr(owner, name, _through_gpu(getattr(owner, name), device))
        for name in "append", "attend", "write", "read", "accept", "keep", "save", "publish":
            if device == "cuda" and hasattr(owner, name):
                monkeypatch.setattr(owner, name, _in_changing_streams(getattr(owner, name)))
    for name in kvx.ops.__all__:
        monkeypatch.setattr(kvx.ops, name, ops_on_gpu.through_gpu(getattr(kvx.ops, name), device))
