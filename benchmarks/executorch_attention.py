"""ExecuTorch's stock attention against kvx's kernel, on the same .pte files and two threads.

The first run installs ExecuTorch, builds the kernel and exports the models, all under build/.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import cold_copies, race_copies

# The tests' helpers install ExecuTorch and export models.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import executorch_build, executorch_calls
from support.executorch_process import load_executorch

THREADS = 2
ROUNDS = 5
EXPORTS = Path(__file__).parent.parent / "build" / "benchmarks" / "executorch"
CAPACITY = 4096
# These are query heads, KV heads and the head size.
SHAPES = {"Llama 3.2 1B": (32, 8, 64), "Llama 3 8B": (32, 8, 128), "SmolLM2-135M": (9, 3, 64)}
PREFILL_TOKENS = 128
# This has the layers of SmolLM2-135M, but fewer of them and a smaller vocabulary.
MODEL = {
    "dim": 576,
    "n_layers": 8,
    "n_heads": 9,
    "n_kv_heads": 3,
    "hidden_dim": 1536,
    "vocab_size": 8192,
    "max_seq_len": PREFILL_TOKENS,
    "max_context_len": CAPACITY,
}
# Outputs may differ by this share of their norm.
ERRORS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class LayerCase:
    shape: str
    queries: int
    tokens: int
    dtype: torch.dtype = torch.float32
    masked: bool = False

    def title(self) -> str:
        step = "decode" if self.queries == 1 else f"prefill {self.queries}"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.shape}, {dtype}, {step} at {self.tokens}" + ", mask" * self.masked

    def inputs(self) -> list[torch.Tensor]:
        heads, kv_heads, dim = SHAPES[self.shape]
        capacity = CAPACITY if self.masked else self.tokens
        q = torch.randn(1, self.queries, heads, dim).to(self.dtype)
        keys, values = torch.randn(2, 1, capacity, kv_heads, dim).to(self.dtype)
        start = self.tokens - self.queries
        inputs = [q, keys.clone(), values.clone(), torch.tensor([start])]
        if self.masked:
            inputs.append(torch.full((self.queries, capacity), -torch.inf).triu(start + 1))
        return inputs


LAYER_CASES = [
    *(LayerCase(shape, 1, 4096) for shape in SHAPES),
    LayerCase("Llama 3.2 1B", 1, 4096, torch.bfloat16),
    LayerCase("Llama 3.2 1B", 1, 4096, masked=True),
    LayerCase("Llama 3.2 1B", 1, 1024, masked=True),
    LayerCase("Llama 3.2 1B", 1, 128),
    LayerCase("Llama 3.2 1B", PREFILL_TOKENS, 4096),
    LayerCase("Llama 3.2 1B", PREFILL_TOKENS, PREFILL_TOKENS),
]


def exported(name: str, export: Callable[..., object], *arguments: object) -> Path:
    path = EXPORTS / f"{name}.pte"
    if not path.exists():
        print(f"Exporting {name}.", file=sys.stderr)
        EXPORTS.mkdir(parents=True, exist_ok=True)
        export(path, *arguments)
    return path


def compare(methods: dict[str, Any], steps: list[list[torch.Tensor]], library: Any) -> list[str]:
    """Checks which kernel each method has and that they agree. Returns the cells of their times."""
    outputs = {}
    for name, method in methods.items():
        calls = library.kvx_executorch_served_nodes()
        outputs[name] = method.execute(steps[0])[0]
        assert (library.kvx_executorch_served_nodes() > calls) == (name == "kvx")
    stock, ours = outputs["stock"], outputs["kvx"]
    assert (ours - stock).float().norm() < ERRORS[stock.dtype] * stock.float().norm()

    contenders = {
        name: [partial(method.execute, inputs) for inputs in steps]
        for name, method in methods.items()
    }
    times = race_copies(contenders, ROUNDS)
    return [f"{times['stock']:.3f}", f"{times['kvx']:.3f}", f"{times['stock'] / times['kvx']:.1f}x"]


def layer_row(case: LayerCase, methods: dict[str, Any], library: Any) -> list[str]:
    inputs = case.inputs()
    used_bytes = 2 * inputs[1][:, : case.tokens].nbytes
    # A prefill is bound by arithmetic, so it needs no cold copies.
    copies = 2 if case.queries > 1 else cold_copies(used_bytes)
    steps = [[x.clone() for x in inputs] for _ in range(copies)]
    return [case.title(), *compare(methods, steps, library)]


def model_rows(methods: dict[str, Any], library: Any) -> list[list[str]]:
    tokens = torch.randint(MODEL["vocab_size"], (1, CAPACITY))

    def step(end: int, count: int) -> list[torch.Tensor]:
        return [tokens[:, end - count : end].clone(), torch.tensor([end - count])]

    for method in methods.values():
        for end in range(PREFILL_TOKENS, CAPACITY + 1, PREFILL_TOKENS):
            method.execute(step(end, PREFILL_TOKENS))
    prefill = f"prefill {PREFILL_TOKENS}"
    cases = {
        "decode at 4096": [step(4096, 1)] * 4,
        "decode at 128": [step(128, 1)] * 4,
        f"{prefill} at 4096": [step(4096, PREFILL_TOKENS)],
        f"{prefill} at 128": [step(128, PREFILL_TOKENS)],
    }
    return [[title, *compare(methods, steps, library)] for title, steps in cases.items()]


def main() -> None:
    warnings.filterwarnings("ignore", module="executorch")
    torch.set_num_threads(1)
    load_executorch(THREADS)
    models = importlib.import_module("support.executorch_models")
    paths = {
        case: exported(case.title(), models.export_layer, *case.inputs()) for case in LAYER_CASES
    }
    paths["model"] = exported("llama", partial(models.export_llama, xnnpack=True), MODEL)

    # A method keeps the kernels that were registered when it was loaded.
    methods = {key: {"stock": models.load(path)} for key, path in paths.items()}
    library = executorch_calls.load(executorch_build.build("kvx_kernel") / "libkvx_kernel.so")
    for key, path in paths.items():
        methods[key]["kvx"] = models.load(path)

    print(f"{describe_cpu()}, ExecuTorch {executorch_build.VERSION} on {THREADS} threads")
    columns = ["Stock, ms", "kvx, ms", "Speedup"]
    rows = (layer_row(case, methods[case], library) for case in LAYER_CASES)
    print_table("One attention layer", ["Layer", *columns], rows)
    print_table("A whole model", ["Step", *columns], model_rows(methods["model"], library))


if __name__ == "__main__":
    main()
