"""Timing on an NVIDIA GPU, by events. The contenders take turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from functools import cache, partial

import kvx
import torch
from kvx._bench.case import MeasurementError, allowed_error

Work = Callable[[], object]


def race(contenders: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """Each contender's median microseconds a call."""
    marks: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {x: [] for x in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            work()  # Without this, the GPU would be idle while the host starts the timed call.
            start.record()
            work()
            end.record()
            marks[name].append((start, end))
        torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in marks.items()
    }


def as_graph(work: Work) -> Work:
    """The work as a CUDA graph, which takes the host's time out of it."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay(_kept_alive: Work = work) -> None:
        graph.replay()

    return replay


@cache
def read_bandwidth() -> float:
    """The bytes a microsecond of a kernel that only reads 2 GiB."""
    data = kvx.from_dlpack(torch.randint(256, [2 << 30], dtype=torch.uint8, device="cuda"))
    return data.shape[0] / race({"": partial(kvx._core.read_all, data)}, 9)[""]


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def check(
    name: str, bits: float, out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> None:
    """Compare one query's output, [heads, dim], with float64 over [tokens, KV heads, dim]."""
    rows = q.double().unflatten(0, (k.shape[1], -1))
    weights = (rows @ k.double().permute(1, 2, 0) / q.shape[1] ** 0.5).softmax(2)
    expected = (weights @ v.double().transpose(0, 1)).flatten(0, 1)
    error = float((out - expected).norm() / expected.norm())
    if not error < allowed_error(bits):
        raise MeasurementError(f"{name} is off by {error:.2g} of its result.")
