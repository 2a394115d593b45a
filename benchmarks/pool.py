"""What a pool gains and costs in a whole model, and latent attention against DynamicCache."""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import kvx
import torch
import transformers
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race

# The attention of DeepSeek-V2-Lite, in two of its layers, each with a dense feed-forward part.
LATENT_MODEL = {
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 4096,
}
LATENT_TOKENS = 4096
DOCUMENT_TOKENS = 2000


def random_ids(count: int, seed: int) -> torch.Tensor:
    return torch.randint(100, 4000, (1, count), generator=torch.Generator().manual_seed(seed))


def overhead(model: Any, rounds: int) -> None:
    """Each request has a salt of its own, so that no hit hides the cost."""
    pool = kvx.transformers.Pool(model)
    prompt = random_ids(16, 0)
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    settings = {"max_new_tokens": 16, "min_new_tokens": 16, **inputs}
    contenders: dict[str, Callable[[], Any]] = {
        "DynamicCache": lambda: model.generate(**settings),
        "kvx Cache": lambda: model.generate(**settings, cache=kvx.transformers.Cache(model.config)),
        "kvx Pool": lambda: pool.generate(**settings, salt=str(time.perf_counter_ns())),
    }
    expected = model.generate(**settings)
    assert all(torch.equal(run(), expected) for run in contenders.values())
    seconds = race(contenders, rounds)
    fastest = min(seconds["DynamicCache"], seconds["kvx Cache"])
    rows = [[name, f"{1000 * x:.1f}", f"{x / fastest - 1:+.1%}"] for name, x in seconds.items()]
    header = "", "ms", "against the faster of the first two"
    print_table("A request of 16 tokens, for 16 more, with no hit", header, rows)


def questions(model: Any) -> None:
    pool = kvx.transformers.Pool(model)
    rows = []
    for number in range(1, 5):
        prompt = torch.cat([random_ids(DOCUMENT_TOKENS, 0), random_ids(20, number)], 1)
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        reused = -pool.stats().prefix_hit_tokens
        seconds, answers = [], []
        for runner in model, pool:
            start = time.perf_counter()
            answers.append(runner.generate(**inputs, max_new_tokens=1))
            seconds.append(time.perf_counter() - start)
        assert torch.equal(*answers)
        reused += pool.stats().prefix_hit_tokens
        rows.append(
            [number, reused, *(f"{x:.3f}" for x in seconds), f"{seconds[0] / seconds[1]:.1f}x"]
        )
    header = "question", "reused", "model, s", "pool, s", "speed"
    print_table(f"The first token, after a document of {DOCUMENT_TOKENS:,} tokens", header, rows)


@torch.no_grad()
def latent_attention(rounds: int) -> None:
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(**LATENT_MODEL)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    caches = {"DynamicCache": transformers.DynamicCache(config=config)}
    for format in "float32", "int8":
        caches[f"kvx {format}"] = kvx.transformers.Cache(config, format=format)
    for cache in caches.values():
        model(random_ids(LATENT_TOKENS, 0), cache=cache, logits_to_keep=1)

    def step(cache: Any) -> torch.Tensor:
        logits: torch.Tensor = model(random_ids(1, 1), cache=cache).logits
        return logits

    logits = {name: step(copy.deepcopy(cache)) for name, cache in caches.items()}
    seconds = race({name: lambda own=cache: step(own) for name, cache in caches.items()}, rounds)
    rows = []
    for name, own in seconds.items():
        error = (logits[name] - logits["DynamicCache"]).norm() / logits["DynamicCache"].norm()
        assert error < 0.02
        speed = seconds["DynamicCache"] / own
        rows.append([name, f"{1000 * own:.1f}", f"{speed:.1f}x", f"{error:.1e}"])
    header = "", "ms", "speed", "relative error"
    print_table(f"A token of latent attention at {LATENT_TOKENS:,} tokens", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    torch.set_num_threads(kvx.get_num_threads())
    print(describe_cpu())
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    overhead(model, options.rounds)
    questions(model)
    latent_attention(options.rounds)


if __name__ == "__main__":
    main()
