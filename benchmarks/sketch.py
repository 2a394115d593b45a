"""Steps by sketches against kvx's own dense ones: on random keys, a model's keys, and a disk."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import kvx
import numpy as np
import page_cache
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._cli.arguments import DEFAULT_MODEL
from sparse import DIM, HEADS, KV_HEADS, fill, normal, plant

SKETCH = kvx.Sparse("sketch")
LAYERS = 2
TOKENS = 1 << 17
# A flat head looks at its sketches once in this many steps, so a round has as many.
FLAT_CYCLE = 17
# Normal queries of these sizes pick about such shares of normal keys.
QUERY_SIZES = {"a fiftieth": 6.5, "a tenth": 4.5, "a fifth": 3.7, "flat": 0.5}
MODEL_TOKENS = 8192
MODEL_STEPS = 2 * FLAT_CYCLE
COLUMNS = "ms", "tokens read", "against itself dense", "int8", "float16", "median error"


def share_read(seq: kvx.Sequence, layers: int) -> float:
    return float(np.mean([seq.tokens_read(layer) for layer in range(layers)])) / len(seq)


def attend(seq: kvx.Sequence, step: Any, **options: Any) -> list[Any]:
    return [seq.attend(layer, q, **options) for layer, q in enumerate(step)]


def race_steps(contenders: dict[str, Callable[[Any], Any]], steps: Any, rounds: int) -> Any:
    """Each contender's mean seconds a step. A step counts with its median over the rounds."""
    seconds = np.zeros((rounds + 1, len(steps), len(contenders)))
    runs = list(contenders.values())
    for turn, step, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runs[index](steps[step])
        seconds[turn, step, index] = time.perf_counter() - start
    return dict(zip(contenders, np.median(seconds[1:], 0).mean(0), strict=True))


def compare(
    seq: kvx.Sequence, others: dict[str, kvx.Sequence], queries: Any, rounds: int
) -> list[str]:
    """Races steps whose queries are [step, layer, 1, heads, dim]. Times are for one layer."""
    layers = queries.shape[1]
    dense = {"own": partial(attend, seq, sparse=False)}
    dense |= {name: partial(attend, own) for name, own in others.items()}
    seconds = race_steps({"sketch": partial(attend, seq), **dense}, queries, rounds)
    shares, errors = [], []
    for step in queries:
        out, expected = np.array(attend(seq, step)), np.array(dense["own"](step))
        errors.append(np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
        shares.append(share_read(seq, layers))
    return [
        f"{1000 * seconds['sketch'] / layers:.2f}",
        f"{np.mean(shares):.1%}",
        *(f"{seconds[name] / seconds['sketch']:.2f}x" for name in dense),
        f"{np.median(errors):.1%}",
    ]


def random_keys(options: argparse.Namespace) -> None:
    def make(format: str, sparse: kvx.Sparse | None = None) -> kvx.Cache:
        # Dense steps are fastest with these too.
        settings = {"precision": "fast", "block_size": 64}
        return kvx.Cache(LAYERS, KV_HEADS, DIM, format=format, sparse=sparse, **settings)

    caches = {format: make(format) for format in ("int8", "float16")}
    dense = {format: fill(cache, TOKENS) for format, cache in caches.items()}
    rows = []
    for format in options.formats:
        cache = make(format, SKETCH)
        seq = fill(cache, TOKENS)
        if format == "int8":
            more = cache.stats().used_bytes / caches["int8"].stats().used_bytes - 1
            print(f"Sketches add {more:.1%} to int8's memory.")
        for name, size in QUERY_SIZES.items():
            queries = size * normal(FLAT_CYCLE, LAYERS, 1, HEADS, DIM)
            # A fork has no steps behind it that would make it rest.
            rows.append([format, name, *compare(seq.fork(), dense, queries, options.rounds)])
    print_table("128K random tokens, one layer", ("rows", "picks", *COLUMNS), rows)


def record_attention(model: Any, tokens: Any) -> list[list[Any]]:
    """Returns each layer's queries, keys and values as [tokens, heads, dim]."""
    import transformers

    layers = []

    def recorded(module: Any, *tensors: Any, **options: Any) -> Any:
        layers.append([x[0].transpose(0, 1).numpy() for x in tensors[:3]])
        return transformers.AttentionInterface()["sdpa"](module, *tensors, **options)

    transformers.AttentionInterface.register("recorded", recorded)
    model.set_attn_implementation("recorded")
    model.base_model(tokens, use_cache=False)
    model.set_attn_implementation("sdpa")
    return layers


def model_keys(options: argparse.Namespace) -> None:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8")
    tokens = torch.tensor([tokenizer(text, truncation=True, max_length=MODEL_TOKENS).input_ids])
    held = tokens.shape[1] - MODEL_STEPS
    layers = record_attention(model, tokens)
    settings = {
        "sketch": {"format": "int8", "sparse": SKETCH},
        "int8": {"format": "int8", "precision": "fast"},
        "float16": {"format": "float16", "precision": "fast"},
    }

    sequences = {}
    for name, own in settings.items():
        sequences[name] = kvx.Cache(len(layers), *layers[0][1].shape[1:], **own).sequence()
        for layer, (_, k, v) in enumerate(layers):
            sequences[name].append(layer, k[:held], v[:held])
    queries = np.stack([q[held:, None] for q, _, _ in layers], 1)
    row = compare(sequences.pop("sketch"), sequences, queries, options.rounds)
    print_table(f"{held:,} tokens of {options.model}, one layer", COLUMNS, [row])

    def decoder(own: dict[str, Any]) -> Callable[[Any], None]:
        cache = kvx.transformers.Cache(model.config, **own)
        model.base_model(tokens[:, :held], cache=cache)

        def decode(position: int) -> None:
            if position == held:
                cache.crop(held - cache.get_seq_length())
            model(tokens[:, position, None], cache=cache)

        return decode

    decoders = {name: decoder(own) for name, own in settings.items()}
    seconds = race_steps(decoders, range(held, tokens.shape[1]), options.rounds)
    rows = [[name, f"{1000 * own:.1f}"] for name, own in seconds.items()]
    print_table("The whole model, in float32", ("cache", "ms a token"), rows)


def disk(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = {"format": "int8", "memory_limit": "1GiB", "spill_dir": folder}
        cache = kvx.Cache(LAYERS, KV_HEADS, DIM, sparse=SKETCH, **settings)
        seq = fill(cache, 1 << 20)
        needles = plant(seq, LAYERS, 20)
        sharp, broad = (
            [(size * normal(1, HEADS, DIM), None) for _ in range(3)] for size in (12, 6)
        )
        cases = {
            "a planted key": (needles, None),
            "sharp attention": (sharp, None),
            "broad attention": (broad, None),
            "dense": (needles[:3], False),
        }
        rows = []
        for name, (steps, rule) in cases.items():
            seconds, sizes, shares, found = [], [], [], 0
            for q, value in steps:
                page_cache.drop(folder)
                bytes_before, start = page_cache.bytes_read(), time.perf_counter()
                outs = [seq.attend(layer, q, sparse=rule) for layer in range(LAYERS)]
                seconds.append(time.perf_counter() - start)
                sizes.append(page_cache.bytes_read() - bytes_before)
                shares.append(share_read(seq, LAYERS) if rule is None else 1)
                found += value is not None and np.allclose(outs, value, atol=0.1)
            rows.append(
                [
                    name,
                    f"{1000 * statistics.median(seconds):,.0f}",
                    f"{statistics.median(shares):.2%}",
                    f"{statistics.median(sizes) / 1e6:,.1f}",
                    "" if value is None else f"{found} of {len(steps)}",
                ]
            )
        stats = cache.stats()
        title = (
            f"{len(seq):,} tokens, {LAYERS} layers, int8, with the page cache dropped: "
            f"{stats.spilled_bytes / 1e9:.2f} GB in files and "
            f"{stats.resident_bytes / 1e6:.0f} MB in memory"
        )
        print_table(title, ("step", "ms", "tokens read", "MB read", "found"), rows)


def main() -> None:
    parts = {"random": random_keys, "model": model_keys, "disk": disk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8, with 8,192 tokens for the model")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--formats", nargs="+", default=["int8", "float16", "kv4"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--folder", help="for the spilled cache (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_cpu())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
