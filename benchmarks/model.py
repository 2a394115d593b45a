"""Time per token of a real model with kvx and with transformers' DynamicCache."""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import kvx
import torch
from harness import print_machine, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

CHUNK = 512
STEPS = 4  # a turn's steps; the first only warms the CPU's caches


class Runner:
    """Decodes the same few tokens again and again from one prefilled cache."""

    def __init__(self, model: Any, cache: Any, tokens: torch.Tensor) -> None:
        self.model, self.cache, self.tail = model, cache, tokens[:, -STEPS:]
        self.times: list[float] = []
        for chunk in tokens[:, :-STEPS].split(CHUNK, dim=1):
            model.base_model(chunk, cache=cache)

    def turn(self) -> None:
        for step, token in enumerate(self.tail.split(1, dim=1)):
            start = time.perf_counter()
            self.logits = self.model(token, cache=self.cache).logits.float()
            if step > 0:
                self.times.append(time.perf_counter() - start)
        self.cache.crop(-STEPS)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file with enough tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--formats", nargs="+", default=["float32", "float16", "int8"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 8000])
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(kvx.get_num_threads())
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    text = options.text.read_text(encoding="utf-8")[: 10 * max(options.lengths)]
    tokens = AutoTokenizer.from_pretrained(options.model)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    if tokens.shape[1] < max(options.lengths):
        parser.error(f"{options.text} has only {tokens.shape[1]} tokens")

    runners = {}
    for length in options.lengths:
        caches = {"DynamicCache": DynamicCache(config=model.config)}
        for format in options.formats:
            caches[f"kvx {format}"] = kvx.transformers.Cache(model.config, format=format)
        for name, cache in caches.items():
            runners[name, length] = Runner(model, cache, tokens[:, :length])
    for _ in range(options.rounds):
        for runner in runners.values():
            runner.turn()

    rows = []
    base = statistics.median(runners["DynamicCache", options.lengths[0]].times)
    for (name, length), runner in runners.items():
        exact = runners["DynamicCache", length].logits.log_softmax(-1)
        divergence = float((exact.exp() * (exact - runner.logits.log_softmax(-1))).sum())
        assert divergence < 0.5 and getattr(runner.cache, "dense_fallbacks", 0) == 0
        seconds = statistics.median(runner.times)
        rows.append([name, f"{length:,}", f"{1000 * seconds:.1f}", f"{seconds / base:.2f}x"])
    print_machine()
    header = "cache", "tokens", "ms a token", f"against DynamicCache at {options.lengths[0]}"
    print_table(f"{options.model} in {options.dtype}", header, rows)


if __name__ == "__main__":
    main()
