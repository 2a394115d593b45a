"""kvx under torch.compile and jax.jit: the cost of one call, and a whole model's decoding step."""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import kvx
import numpy as np
import torch
import transformers
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table

LAYERS = 32
WARM_STEPS = 4


def interleaved(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median seconds of each call. No contender is always first."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    turns = list(calls.items())
    for _ in range(WARM_STEPS + rounds):
        for name, call in turns:
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
        turns.reverse()
    return {name: median(samples[WARM_STEPS:]) for name, samples in seconds.items()}


def measure_calls() -> None:
    """Each layer holds 16 tokens, so nearly all the time is that of making the call."""
    import jax

    seq = kvx.Cache(LAYERS, 2, 64).sequence()
    tokens = torch.randn(16, 2, 64)
    for layer in range(LAYERS):
        seq.append(layer, tokens, tokens)

    def step(q: Any, layers: int) -> Any:
        for layer in range(layers):
            q = seq.attend(layer, q)
        return q

    def jax_step(handle: Any, q: Any, layers: int) -> Any:
        for layer in range(layers):
            handle, q = kvx.jax.attend(handle, layer, q)
        return q

    q = torch.randn(1, 8, 64)
    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    alone = torch.compile(lambda q: step(q, 1), fullgraph=True)
    empty = torch.compile(lambda q: q + tokens[0, 0], fullgraph=True)
    assert torch.equal(compiled(q, LAYERS), step(q, LAYERS))
    calls = {
        "eager": lambda: step(q, LAYERS),
        "compiled": lambda: compiled(q, LAYERS),
        "eager alone": lambda: step(q, 1),
        "compiled alone": lambda: alone(q),
        "empty": lambda: empty(q),
    }
    micros = {name: 1e6 * x for name, x in interleaved(calls, 2000).items()}

    # While JAX has a handle, each call from Python first waits for JAX.
    jitted = jax.jit(jax_step, static_argnums=2)
    inputs = kvx.jax.handle(seq), jax.numpy.asarray(q.numpy())
    assert np.array_equal(jitted(*inputs, LAYERS), step(q, LAYERS))
    calls = {
        "jit": lambda: jitted(*inputs, LAYERS).block_until_ready(),
        "jit alone": lambda: jitted(*inputs, 1).block_until_ready(),
    }
    micros |= {name: 1e6 * x for name, x in interleaved(calls, 2000).items()}
    rows = [
        [name, f"{micros[name] / LAYERS:.1f}", f"{micros[f'{name} alone']:.1f}"]
        for name in ("eager", "compiled", "jit")
    ]
    rows.append(["compiled, with a sum in place of kvx", "", f"{micros['empty']:.1f}"])
    print_table("µs for one attend", ("way", f"as one of {LAYERS}", "alone"), rows)


class Decoder:
    """One cache and one way to run the model, which go through the same text as all others."""

    def __init__(self, forward: Any, cache: Any, tokens: torch.Tensor) -> None:
        self.forward, self.cache = forward, cache
        self.steps = (token.clone() for token in tokens.split(1, 1))

    def __call__(self) -> None:
        self.logits = self.forward(next(self.steps), self.cache)


def measure_model(model: Any, tokens: torch.Tensor, length: int, steps: int) -> list[list[str]]:
    def forward(ids: torch.Tensor, cache: Any) -> torch.Tensor:
        return model(ids, cache=cache, logits_to_keep=1).logits

    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True)
    end = length + WARM_STEPS + steps
    dtype = str(model.dtype).removeprefix("torch.")
    caches = {
        "StaticCache, compiled": transformers.StaticCache(model.config, max_cache_len=end),
        f"kvx {dtype}, compiled": kvx.transformers.Cache(model.config),
        "kvx int8, compiled": kvx.transformers.Cache(model.config, format="int8"),
    }
    for cache in caches.values():
        forward(tokens[:, :length], cache)
    rest = tokens[:, length:end]
    decoders = {name: Decoder(compiled, cache, rest) for name, cache in caches.items()}
    eager_cache = copy.deepcopy(caches[f"kvx {dtype}, compiled"])
    decoders[f"kvx {dtype}, eager"] = Decoder(forward, eager_cache, rest)

    seconds = interleaved(dict(decoders), steps)
    exact = decoders["StaticCache, compiled"].logits.float().log_softmax(-1)
    rows = []
    for name, decoder in decoders.items():
        divergence = (exact.exp() * (exact - decoder.logits.float().log_softmax(-1))).sum()
        assert divergence < 0.05 and getattr(decoder.cache, "dense_fallbacks", 0) == 0, name
        ratio = seconds["StaticCache, compiled"] / seconds[name]
        rows.append([f"{length:,}", name, f"{1000 * seconds[name]:.1f} ({ratio:.2f}x)"])
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file with enough tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--lengths", type=int, nargs="*", default=[16, 8000])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    torch.set_num_threads(kvx.get_num_threads())
    print(describe_cpu())
    if options.lengths:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype
        )
        needed = max(options.lengths) + WARM_STEPS + options.steps
        text = options.text.read_text(encoding="utf-8")[: 10 * needed]
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        if tokens.shape[1] < needed:
            parser.error(f"{options.text} has only {tokens.shape[1]} tokens")
        rows = [measure_model(model, tokens, x, options.steps) for x in options.lengths]
        title = f"{options.model} in {options.dtype}; speed against StaticCache"
        print_table(title, ("tokens", "cache", "a token, ms"), [x for part in rows for x in part])
    measure_calls()


if __name__ == "__main__":
    main()
