"""A real model with kvx and with transformers' caches: time and memory. Linux only."""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import kvx
import torch
import transformers
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from process_memory import memory_status, reset_peak_memory


@dataclass
class Runner:
    """One kind of cache at one length, with the figures of all its trials."""

    model: Any
    make_cache: Callable[[], Any]
    first_seconds: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    held_bytes: list[int] = field(default_factory=list)

    def forward(self, tokens: torch.Tensor, seconds: list[float]) -> None:
        start = time.perf_counter()
        self.logits = self.model(tokens, cache=self.cache, logits_to_keep=1).logits
        seconds.append(time.perf_counter() - start)

    def start(self, prompt: torch.Tensor, token: torch.Tensor) -> None:
        """Memory covers the prompt and one more step, as a cache may copy itself in each."""
        self.cache = None
        before = settled_memory()
        reset_peak_memory()
        self.cache = self.make_cache()
        self.forward(prompt, self.first_seconds)
        self.forward(token, [])
        self.peak_bytes.append(memory_status("VmHWM") - before)
        self.held_bytes.append(settled_memory() - before)


def settled_memory() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return memory_status("VmRSS")


def contenders(model: Any, formats: list[str], longest: int) -> dict[str, Runner]:
    makers = {
        "DynamicCache": transformers.DynamicCache,
        "StaticCache": partial(transformers.StaticCache, max_cache_len=longest),
        "QuantizedCache": partial(transformers.QuantizedCache, "quanto", nbits=4),
        **{f"kvx {name}": partial(kvx.transformers.Cache, format=name) for name in formats},
    }
    return {
        name: Runner(model, partial(make, config=model.config)) for name, make in makers.items()
    }


def trials_and_steps(length: int) -> tuple[int, int]:
    """A long prompt takes long to read, so it gets fewer trials, with more steps in each."""
    if length < 500:
        return 25, 8
    if length < 4000:
        return 3, 16
    return 1, 24


def measure(
    model: Any, tokens: torch.Tensor, length: int, options: argparse.Namespace
) -> list[list[str]]:
    trials, steps = trials_and_steps(length)
    trials = min(trials, options.trials)
    runners = contenders(model, options.formats, length + 1 + steps)
    turns = list(runners.values())
    for _ in range(trials):
        for runner in turns:
            runner.start(tokens[:, :length], tokens[:, length : length + 1])
        for at in range(length + 1, length + 1 + steps):
            for runner in turns:
                runner.forward(tokens[:, at : at + 1], runner.step_seconds)
        turns.reverse()  # no contender is always first

    base = runners["DynamicCache"]
    rows = []
    exact = base.logits.float().log_softmax(-1)
    for name, runner in runners.items():
        divergence = (exact.exp() * (exact - runner.logits.float().log_softmax(-1))).sum()
        assert divergence < (2 if name == "QuantizedCache" else 0.05), (name, divergence)
        assert getattr(runner.cache, "dense_fallbacks", 0) == 0
        first = median(runner.first_seconds)
        step = median(runner.step_seconds)
        times = (
            f"{first:.3g} ({median(base.first_seconds) / first:.2f}x)",
            f"{1000 * step:.1f} ({median(base.step_seconds) / step:.2f}x)",
        )
        sizes = (
            f"{median(samples) / 1e6:.0f}" for samples in (runner.peak_bytes, runner.held_bytes)
        )
        rows.append([f"{length:,}", name, *times, *sizes])
    return rows


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file with enough tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--formats", nargs="+", help="by default, the dtype, int8 and kv4")
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 2048, 8000])
    parser.add_argument("--trials", type=int, default=25, help="at most this many prefills")
    options = parser.parse_args()
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # quanto needs ninja
    torch.set_num_threads(kvx.get_num_threads())
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    text = options.text.read_text(encoding="utf-8")[: 10 * max(options.lengths) + 1000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    if tokens.shape[1] < max(options.lengths) + 30:
        parser.error(f"{options.text} has only {tokens.shape[1]} tokens")

    options.formats = options.formats or [options.dtype, "int8", "kv4"]
    for runner in contenders(model, options.formats, 3).values():  # loads the weights and the code
        runner.start(tokens[:, :2], tokens[:, 2:3])
    print(describe_cpu())
    header = "tokens", "cache", "first token, s", "a token, ms", "peak, MB", "held, MB"
    for length in options.lengths:
        rows = measure(model, tokens, length, options)
        print_table(f"{options.model} in {options.dtype}; speed against DynamicCache", header, rows)


if __name__ == "__main__":
    main()
