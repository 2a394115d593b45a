"""kvx generate: what is the same for every framework."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from .. import Stats
from .errors import UserError
from .text import size_text

# A prompt is fed in chunks of this many tokens, which bounds the memory of the activations.
PREFILL_CHUNK = 512


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt's tokens, as a chat turn if the model has a template.

    A control token that the prompt spells out, such as <|im_end|>, stays plain text.
    """
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt, split_special_tokens=True, verbose=False))

    def as_chat_turn(content: str) -> str:
        return render(tokenizer, [{"role": "user", "content": content}])

    return encode_within(tokenizer, as_chat_turn, prompt)


def render(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    """A conversation in the model's template, up to where its answer starts."""
    return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def encode_within(tokenizer: Any, surround: Callable[[str], str], text: str) -> list[int]:
    """The tokens of `surround(text)`, in which only `surround` can give control tokens."""

    def tokens(part: str, **options: bool) -> list[int]:
        return list(tokenizer.encode(part, add_special_tokens=False, verbose=False, **options))

    plain_tokens = tokens(text, split_special_tokens=True)
    spells_control_token = plain_tokens != tokens(text)
    if not spells_control_token:
        return tokens(surround(text))
    before, _, after = surround("\0").partition("\0")
    return tokens(before) + plain_tokens + tokens(after)


def answer_limit(options: argparse.Namespace, prompt_tokens: int, context: int | None) -> int:
    """The most tokens that the answer may have: --max-new-tokens, or what the context leaves."""
    if prompt_tokens == 0:
        raise UserError(f"{options.model} made no tokens of the prompt. Has it a tokenizer?")
    wanted: int = options.max_new_tokens
    if context is None:
        return wanted
    if prompt_tokens >= context:
        raise UserError(
            f"the prompt has {prompt_tokens:,} tokens, but {options.model} takes {context:,} with "
            "the answer. Shorten the prompt, or choose another --model."
        )
    return min(wanted, context - prompt_tokens)


class Progress:
    """Tells on standard error how an answer is going, and at the end how fast it was."""

    def __init__(self, options: argparse.Namespace, prompt_tokens: int, answer_limit: int) -> None:
        # A terminal's encoding may lack a character of the answer.
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        self._options = options
        self._prompt_tokens = prompt_tokens
        self._answer_limit = answer_limit
        self._start = time.perf_counter()
        self._token_times: list[float] = []

    def begin_prompt(self, reused_tokens: int) -> None:
        """`reused_tokens` of the prompt came from the prefix store, and need no reading."""
        self._reused_tokens = reused_tokens
        self._bar = tqdm(
            initial=reused_tokens,
            total=self._prompt_tokens,
            bar_format="Reading the prompt: {n:,} of {total:,} tokens, {remaining} left",
            mininterval=1,
            leave=False,
            disable=self._prompt_tokens - reused_tokens <= PREFILL_CHUNK,
        )

    def prompt_read_to(self, tokens: int) -> None:
        self._bar.update(tokens - self._bar.n)

    def got_token(self) -> None:
        self._bar.close()
        self._token_times.append(time.perf_counter())

    def report(self, stats: Stats, default_format: str, cached_tokens: int) -> None:
        lines = (
            f"prompt: {self._prompt_summary()}",
            f"answer: {self._answer_summary()}",
            f"cache:  {self._cache_summary(stats, default_format, cached_tokens)}",
        )
        print("", *lines, sep="\n", file=sys.stderr)

    def _prompt_summary(self) -> str:
        text = f"{self._prompt_tokens:,} tokens"
        if self._options.prefix_store:
            text += f" ({self._reused_tokens:,} from the prefix store)"
        seconds = self._token_times[0] - self._start
        return f"{text}, {self._prompt_tokens / seconds:.0f} tokens/s"

    def _answer_summary(self) -> str:
        count = len(self._token_times)
        text = f"{count:,} tokens"
        if count > 1:
            seconds = self._token_times[-1] - self._token_times[0]
            text += f", {(count - 1) / seconds:.1f} tokens/s"
        if count == self._answer_limit and count < self._options.max_new_tokens:
            text += " (the model's context is full)"
        return text

    def _cache_summary(self, stats: Stats, default_format: str, cached_tokens: int) -> str:
        format = self._options.format.name if self._options.format else default_format
        size = size_text(stats.used_bytes + stats.exact_bytes)
        text = f"{size} in {format} for {cached_tokens:,} tokens"
        if stats.spilled_bytes:
            text += f", {size_text(stats.spilled_bytes)} of it on disk"
        return text
