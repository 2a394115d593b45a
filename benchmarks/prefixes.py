"""Time to the first token in a fresh process, with and without a stored prefix."""

from __future__ import annotations

import argparse
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table

# The tests' helper starts a server.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import servers


def first_token(options: argparse.Namespace, store: str | None) -> tuple[float, int, list[int]]:
    """The seconds, with `match` and the model's id in them; the reused tokens; the answer."""
    import kvx.transformers
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    text = options.text.read_text(encoding="utf-8")[: 10 * options.tokens]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : options.tokens]
    model.generate(tokens[:, :8], max_new_tokens=1)  # pages the weights in, for all contenders

    start = time.perf_counter()
    if store:
        cache = kvx.transformers.match(model, tokens, prefix_store=store)
    else:
        cache = kvx.transformers.Cache(model.config)
    reused = cache.get_seq_length()
    first = model.generate(tokens, cache=cache, max_new_tokens=1)
    seconds = time.perf_counter() - start
    if store:
        kvx.transformers.publish(cache, tokens)
    answer = model.generate(
        first, attention_mask=torch.ones_like(first), cache=cache, max_new_tokens=15
    )
    return seconds, reused, answer[0, options.tokens :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file with enough tokens")
    parser.add_argument("stores", nargs="*", help="URLs to measure beside a temporary folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--valkey", action="store_true", help="also start a server on loopback")
    options = parser.parse_args()
    valkey = shutil.which("valkey-server")
    if options.valkey and not valkey:
        parser.error("--valkey needs valkey-server on PATH")

    def in_fresh_process(store: str | None) -> tuple[float, int, list[int]]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(first_token, options, store).result()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        stores = {"none": None, "folder": f"{folder}/store"}
        if options.valkey:
            stores["valkey"] = running.enter_context(servers.valkey(valkey, Path(folder))).url
        stores |= {url.partition(":")[0]: url for url in options.stores}
        for store in filter(None, stores.values()):
            in_fresh_process(store)
        rounds = [
            {name: in_fresh_process(store) for name, store in stores.items()}
            for _ in range(options.rounds)
        ]
    assert len({tuple(answer) for turn in rounds for _, _, answer in turn.values()}) == 1
    seconds = {name: statistics.median(turn[name][0] for turn in rounds) for name in stores}
    rows = [
        [name, f"{rounds[0][name][1]:,}", f"{median:.2f}", f"{seconds['none'] / median:.1f}x"]
        for name, median in seconds.items()
    ]
    print(describe_cpu())
    header = "store", "tokens reused", "seconds", "sooner"
    print_table(f"{options.model}, {options.tokens:,} tokens", header, rows)


if __name__ == "__main__":
    main()
