"""The machine that a report comes from, and the frameworks that it has."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from pathlib import Path

from .. import __version__, _core, get_num_threads

_REPORTED_PACKAGES = "numpy", "torch", "mlx", "mlx-lm", "flashinfer-python"


def installed(package: str) -> str | None:
    """The package's version, or None if it is not installed. Nothing is imported."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def print_machine(device: str) -> None:
    """Print the heading of a command's report: the device, the system and the packages."""
    hardware = _core.hardware_name(device)
    if device == "cpu":
        hardware += f", {get_num_threads()} threads"
    versions = {name: installed(name) for name in _REPORTED_PACKAGES}
    packages = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    print(f"kvx {__version__} on {device}: {hardware}")
    print(f"{platform.platform()}, Python {platform.python_version()}, {packages}", flush=True)


def describe_cpu() -> str:
    """The CPU's model, the threads and the instruction set, short enough for a plot's caption."""
    model = platform.machine()
    info = Path("/proc/cpuinfo")
    if info.exists() and (found := re.search(r"model name\s*: (.*)", info.read_text())):
        model = found[1]
    return f"{model}, {get_num_threads()} threads, {_core.instruction_set()} kernels"


def is_cuda(device: str) -> bool:
    return device.startswith("cuda")


def torch_device(device: str) -> str:
    """torch's name for one of kvx's devices, or "cpu" if torch cannot use it."""
    import torch

    if device == "metal" and torch.backends.mps.is_available():
        return "mps"
    if is_cuda(device) and torch.cuda.is_available():
        return device
    return "cpu"
