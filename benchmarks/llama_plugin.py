"""A whole model in llama.cpp, built for this CPU, with and without the ggml plug-in."""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import kvx
import native_build
import numpy as np
import random_llama
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table
from kvx._bench.timing import race

DECODED, PREFILLED = 16, 512  # tokens in a turn
# The two differ by ggml's rounding of queries, which a model's layers magnify.
MOST_LOGIT_ERROR = 0.1


def model_file(name: str) -> Path:
    """A GGUF file as it is, or one with Q8_0 weights for a random shape or a model of the hub."""
    if name.endswith(".gguf"):
        return Path(name)
    path = native_build.BUILD / f"{name.replace('/', '--')}.gguf"
    if not path.exists() and name in random_llama.SHAPES:
        random_llama.write(random_llama.SHAPES[name], path)
    elif not path.exists():
        from huggingface_hub import snapshot_download

        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        converter = native_build.LLAMA_TREE / "convert_hf_to_gguf.py"
        command = [sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", path]
        subprocess.run(command, check=True, capture_output=True)
    return path


class Context:
    """One of llama.cpp's contexts, which has kvx only if the plug-in was loaded before it."""

    def __init__(self, model: int, cache_type: str, tokens: np.ndarray) -> None:
        self.library = native_build.llama()
        self.tokens = tokens
        self.vocabulary = self.library.peer_vocabulary(model)
        self.handle = self.library.peer_context(
            model, cache_type.encode(), len(tokens), kvx.get_num_threads()
        )
        if not self.handle:
            sys.exit(f"llama.cpp made no context with a cache in {cache_type}.")

    def feed(self, depth: int, count: int, step: int) -> None:
        logits = self.library.peer_feed(
            self.handle, depth, self.tokens[depth:].ctypes.data, count, step
        )
        if not logits:
            sys.exit("llama.cpp failed to decode.")
        self.logits = np.ctypeslib.as_array(logits, (self.vocabulary,)).copy()


def measure(stock: Context, served: Context, depth: int, rounds: int) -> Iterator[list[str]]:
    """Rows for decoding and prefill. Both contexts hold the keys of one real prefill."""
    if depth > 0:
        served.feed(0, depth, PREFILLED)
        if not stock.library.peer_copy_cache(stock.handle, served.handle):
            sys.exit("llama.cpp failed to copy the cache.")
    count_served = ctypes.CDLL(kvx.get_plugin("ggml")).kvx_ggml_served_nodes
    for work, count, step, turns in (
        ("decode", DECODED, 1, 10 * rounds if depth == 0 else 3 * rounds),
        ("prefill", PREFILLED, PREFILLED, rounds),
    ):
        contexts = {"stock": stock, "kvx": served}
        before = count_served()
        feeds = {name: partial(own.feed, depth, count, step) for name, own in contexts.items()}
        seconds = race(feeds, turns)
        error = np.linalg.norm(served.logits - stock.logits) / np.linalg.norm(stock.logits)
        if count_served() == before or not error < MOST_LOGIT_ERROR:
            sys.exit(f"kvx was not used, or is wrong: the logits differ by {error:.2g}.")
        times = [f"{1000 * seconds[name] / count:.2f}" for name in contexts]
        yield [work, *times, f"{seconds['stock'] / seconds['kvx']:.2f}x", f"{error:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = f"a GGUF file, a model of the hub, or one of {', '.join(random_llama.SHAPES)}"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help=models)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 4096, 16384])
    parser.add_argument("--caches", nargs="+", default=["f16", "q8_0"], help="or q4_0")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if any(depth < 0 or depth % PREFILLED for depth in options.depths):
        parser.error(f"each depth must be a multiple of {PREFILLED}")

    library = native_build.llama()
    model = library.peer_load(os.fsencode(model_file(options.model)))
    if not model:
        sys.exit(f"llama.cpp cannot load {options.model}.")
    vocabulary = library.peer_vocabulary(model)
    tokens = np.random.default_rng(0).integers(0, vocabulary, max(options.depths) + PREFILLED, "i4")
    stock = {cache: Context(model, cache, tokens) for cache in options.caches}
    if not library.peer_load_plugin(os.fsencode(kvx.get_plugin("ggml"))):
        sys.exit("ggml did not load the plug-in.")
    served = {cache: Context(model, cache, tokens) for cache in options.caches}

    rows = (
        [f"{depth:,}", cache, *row]
        for depth in options.depths
        for cache in options.caches
        for row in measure(stock[cache], served[cache], depth, options.rounds)
    )
    header = "Depth", "Cache", "Work", "Stock", "kvx", "Gain", "Logits differ by"
    print_table(f"{options.model}, ms a token, on {describe_cpu()}", header, rows)


if __name__ == "__main__":
    main()
