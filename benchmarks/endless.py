"""A model reads far past its context with shifted sinks: its perplexity, memory and time."""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path
from typing import Any

import kvx
import torch
import transformers
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race
from kvx._cli.arguments import DEFAULT_MODEL
from process_memory import memory_status

SINKS = 4
CHUNK = 500
PART = 5000


def losses(model: Any, cache: Any, ids: torch.Tensor, targets: torch.Tensor) -> float:
    logits = model(ids[None], cache=cache).logits[0]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()


def fresh_perplexity(model: Any, ids: torch.Tensor, start: int, options: dict[str, Any]) -> float:
    """Each chunk of the part gets a new cache, which is given only the sinks and one window."""
    total = 0.0
    for first in range(start, start + PART, CHUNK):
        cache = kvx.transformers.Cache(model.config, **options)
        context = torch.cat([ids[:SINKS], ids[first - options["window"] : first]])
        model(context[None], cache=cache, logits_to_keep=1)
        total += losses(model, cache, ids[first:][:CHUNK], ids[first + 1 :][:CHUNK])
    return math.exp(total / PART)


def step_of(model: Any, cache: Any) -> Any:
    def step() -> None:
        model(torch.tensor([[100]]), cache=cache)
        cache.crop(-1)

    return step


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of plain text, in UTF-8")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", type=int, default=6, help=f"of {PART} tokens")
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--format", default="int8")
    given = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    ids = torch.tensor(tokenizer.encode(given.text.read_text("utf-8"), verbose=False))
    if len(ids) <= given.parts * PART:
        parser.error(f"the text has only {len(ids):,} tokens")
    options = {"format": given.format, "window": given.window, "sink_tokens": SINKS, "shift": True}
    print(describe_cpu())

    cache, rows, steps = kvx.transformers.Cache(model.config, **options), [], {}
    for start in range(0, given.parts * PART, PART):
        began = time.perf_counter()
        total = sum(
            losses(model, cache, ids[first:][:CHUNK], ids[first + 1 :][:CHUNK])
            for first in range(start, start + PART, CHUNK)
        )
        milliseconds = 1000 * (time.perf_counter() - began) / PART
        sizes = cache.stats().used_bytes, memory_status("VmRSS")
        figures = math.exp(total / PART), milliseconds, *(size / 2**20 for size in sizes)
        rows.append([f"{start + PART:,}", *(f"{figure:.2f}" for figure in figures)])
    header = "up to", "perplexity", "ms a token", "cache MiB", "process MiB"
    print_table(f"Reading in chunks of {CHUNK}", header, rows)
    print(f"\nThe last part from fresh caches: {fresh_perplexity(model, ids, start, options):.2f}")

    steps[f"shifted, at {given.parts * PART:,}"] = step_of(model, cache)
    for name, shift in ("shifted", True), ("not shifted", False):
        short = kvx.transformers.Cache(model.config, **options | {"shift": shift})
        model(ids[None, : 2 * given.window], cache=short, logits_to_keep=1)
        steps[f"{name}, at {2 * given.window:,}"] = step_of(model, short)
    rows = [[name, f"{1000 * seconds:.1f}"] for name, seconds in race(steps, 61).items()]
    print_table("Decoding", ("", "ms a token"), rows)


if __name__ == "__main__":
    main()
