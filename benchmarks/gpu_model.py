"""A whole model on an NVIDIA GPU, with kvx and with transformers' own cache."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import kvx.transformers
import torch
from kvx._bench.case import MeasurementError
from kvx._bench.tables import print_table
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

# The shape of Llama 3.1 8B. The weights are random.
CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=1 << 18,
)
FORMATS = ["bfloat16", "int8", "kv4"]
PROMPT_TOKENS = 8192
DECODING = [(1, 2048), (1, 131072), (8, 32768)]  # sequences and tokens
STEPS = 6
TURNS = 2


def new_cache(name: str) -> Any:
    if name in FORMATS:
        return kvx.transformers.Cache(CONFIG, format=name, precision="fast")
    return DynamicCache(config=CONFIG)


def timed(work: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    result = work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end), result


def used_bytes() -> int:
    """All that the process has on the GPU. Neither torch nor kvx gives any back during a run."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def run(model: Any, name: str, rows: int, past: int, new: int) -> tuple[float, int, torch.Tensor]:
    """Feed `new` tokens after `past` random ones. Gives milliseconds, bytes, and some logits."""
    torch.manual_seed(0)
    kvx.Cache(1, 1, 8, device="cuda").release_memory()
    torch.cuda.empty_cache()
    before = used_bytes()
    cache = new_cache(name)
    shape = 2, rows, CONFIG.num_key_value_heads, past, CONFIG.head_dim
    for layer in range(CONFIG.num_hidden_layers if past else 0):
        cache.update(*torch.randn(shape, dtype=model.dtype, device="cuda"), layer)
    torch.cuda.empty_cache()
    tokens = torch.randint(CONFIG.vocab_size, (rows, new), device="cuda")
    steps = [
        timed(lambda: model(tokens, cache=cache, logits_to_keep=1).logits)
        for _ in range(STEPS if past else 1)
    ]
    return statistics.median(ms for ms, _ in steps), used_bytes() - before, steps[0][1].float()


def race(model: Any, title: str, rows: int, past: int, new: int) -> list[str]:
    names = ["DynamicCache", *FORMATS]
    turns = [{name: run(model, name, rows, past, new) for name in names} for _ in range(TURNS)]
    best = {name: min((turn[name] for turn in turns), key=lambda x: x[0]) for name in names}
    stock_ms, _, stock_logits = best["DynamicCache"]
    cells = [title]
    for name, (ms, used, logits) in best.items():
        error = float((logits - stock_logits).norm() / stock_logits.norm())
        if not error < (0.5 if name == "kv4" else 0.2):
            raise MeasurementError(f"{name} is off by {error:.2g} of the logits.")
        cells.append(f"{ms:.1f}, {stock_ms / ms:.2f}x, {used / 2**30:.1f}")
    return cells


@torch.no_grad()
def model(_rounds: int) -> None:
    with torch.device("cuda"):
        llama = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    rows = [race(llama, f"a prompt of {PROMPT_TOKENS:,}", 1, 0, PROMPT_TOKENS)]
    for count, tokens in DECODING:
        rows.append(race(llama, f"a token of {count} at {tokens:,}", count, tokens, 1))
    title = "Llama 3.1 8B's shape in transformers: milliseconds, speed, and GiB beside the weights"
    print_table(title, ["work", "DynamicCache", *(f"kvx {name}" for name in FORMATS)], rows)
