"""kvx generate: what is the same for every framework."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import Stats
from .errors import UserError
from .text import size_text

PREFILL_CHUNK = 512  # tokens: bounds the activations' memory, and paces the progress line


def load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"the model {name} is no folder. Give the folder that holds config.json.")
    try:
        return loader(name, **options)
    except Exception as error:  # the hub, the readers and the models each have their own
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise UserError(f"cannot load the model {name}: {reason}") from None


def causal_context(config: Any, name: str) -> int | None:
    """How many tokens a causal transformers model takes. Refuses an encoder-decoder."""
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder. Choose a causal language model.")
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt as a chat turn, where the model has a template. What it says stays plain text."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt, split_special_tokens=True, verbose=False))

    def render(content: str) -> str:
        turn = [{"role": "user", "content": content}]
        return str(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))

    def tokens(text: str, **options: bool) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))

    words = tokens(prompt, split_special_tokens=True)
    if words == tokens(prompt):  # it spells no control token
        return tokens(render(prompt))
    before, _, after = render("\0").partition("\0")
    return tokens(before) + words + tokens(after)


def room(options: argparse.Namespace, prompt_tokens: int, context: int | None) -> int:
    """How many new tokens the model's context has room for."""
    if prompt_tokens == 0:
        raise UserError(f"{options.model} made no tokens of the prompt. Has it a tokenizer?")
    if context is not None and prompt_tokens >= context:
        raise UserError(
            f"the prompt has {prompt_tokens:,} tokens, but {options.model} takes {context:,} with "
            "the answer. Shorten the prompt, or choose another --model."
        )
    wanted: int = options.max_new_tokens
    return wanted if context is None else min(wanted, context - prompt_tokens)


def show_progress(done: int, total: int) -> None:
    """On one line of a terminal, or on ten of a log."""
    chunks = (total - 1) // PREFILL_CHUNK
    if chunks and (sys.stderr.isatty() or done // PREFILL_CHUNK % -(-chunks // 10) == 0):
        line = f"Reading the prompt: {done:,} of {total:,} tokens"
        print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


class Clock:
    """Notes when each token of the answer comes."""

    def __init__(self) -> None:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        self._start = time.perf_counter()
        self._times: list[float] = []
        self.reused = 0  # of the prompt's tokens

    def tick(self) -> None:
        if not self._times and sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)  # the progress line
        self._times.append(time.perf_counter())

    def report(
        self,
        options: argparse.Namespace,
        prompt_tokens: int,
        room: int,
        stats: Stats,
        format: str,
        held: int,
    ) -> None:
        first, last, count = self._times[0], self._times[-1], len(self._times)
        speed = f", {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
        cut = " (the model's context is full)" if count == room < options.max_new_tokens else ""
        size = size_text(stats.used_bytes + stats.exact_bytes)
        reused = f" ({self.reused:,} from the prefix store)" if options.prefix_store else ""
        spilled = f", {size_text(stats.spilled_bytes)} of it on disk" if stats.spilled_bytes else ""
        print(
            f"\nprompt: {prompt_tokens:,} tokens{reused}, "
            f"{prompt_tokens / (first - self._start):.0f} tokens/s\n"
            f"answer: {count:,} tokens{speed}{cut}\n"
            f"cache:  {size} in {format} for {held:,} tokens{spilled}",
            file=sys.stderr,
        )


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Options and files that the library refuses are the user's to fix."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from None
