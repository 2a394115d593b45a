"""kvx generate: loading a transformers model, and running it."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from ..transformers import Cache  # first, as it explains a missing extra

# isort: split
import torch
import transformers

from .errors import UserError
from .text import size_text

PREFILL_CHUNK = 512  # tokens: bounds the activations' memory, and paces the progress line


def _load(auto: Any, name: str, **options: Any) -> Any:
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"--model {name} is no folder. Give the folder that holds config.json.")
    try:
        return auto.from_pretrained(name, **options)
    except Exception as error:  # the hub, the readers and the models each have their own
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise UserError(f"cannot load the model {name}: {reason}") from None


def _encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt as a chat turn, where the model has a template. What it says stays plain text."""
    plain = {"split_special_tokens": True, "verbose": False}
    if not tokenizer.chat_template:
        return torch.tensor([tokenizer(prompt, **plain).input_ids])

    def render(content: str) -> str:
        turn = [{"role": "user", "content": content}]
        return str(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))

    def encode(text: str, **options: bool) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, **options).input_ids)

    words = encode(prompt, **plain)
    if words == encode(prompt, verbose=False):  # it spells no control token
        return torch.tensor([encode(render(prompt), verbose=False)])
    before, _, after = render("\0").partition("\0")
    return torch.tensor([encode(before) + words + encode(after)])


def _prefill(model: Any, tokens: torch.Tensor, cache: Cache) -> None:
    """Feeds all but the last chunk, which `generate` needs for its first logits."""
    total = tokens.shape[1]
    ends = range(PREFILL_CHUNK, total, PREFILL_CHUNK)
    for step, end in enumerate(ends):
        if sys.stderr.isatty() or step % -(-len(ends) // 10) == 0:
            line = f"Reading the prompt: {end - PREFILL_CHUNK:,} of {total:,} tokens"
            print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
        model.base_model(tokens[:, end - PREFILL_CHUNK : end], cache=cache, use_cache=True)


class _Streamer(transformers.TextStreamer):
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            if not self.times and sys.stderr.isatty():
                print("\033[K", end="", file=sys.stderr, flush=True)  # the progress line
            self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]


def _room(config: Any, name: str, prompt_tokens: int, wanted: int) -> int:
    """How many new tokens the model's context has room for."""
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if context is None:
        return wanted
    if prompt_tokens >= context:
        raise UserError(
            f"the prompt has {prompt_tokens:,} tokens, but {name} takes {context:,} with the "
            "answer. Shorten the prompt, or choose another --model."
        )
    return min(wanted, int(context) - prompt_tokens)


def answer(prompt: str, options: argparse.Namespace) -> None:
    transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    config = _load(transformers.AutoConfig, options.model)
    format = options.format or options.dtype
    try:
        cache = Cache(config, format=format)
    except ValueError as error:
        raise UserError(str(error)) from None
    if config.is_encoder_decoder:
        raise UserError(f"{options.model} is an encoder-decoder. Choose a causal language model.")
    tokenizer = _load(transformers.AutoTokenizer, options.model)
    tokens = _encode(tokenizer, prompt)
    prompt_tokens = tokens.shape[1]
    if prompt_tokens == 0:
        raise UserError(f"{options.model} made no tokens of the prompt. Has it a tokenizer?")
    room = _room(config, options.model, prompt_tokens, options.max_new_tokens)
    model = _load(transformers.AutoModelForCausalLM, options.model, dtype=options.dtype)
    model.set_attn_implementation("kvx")  # a model that cannot switch keeps its own

    streamer = _Streamer(tokenizer)
    start = time.perf_counter()
    with torch.inference_mode():
        _prefill(model, tokens, cache)
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            cache=cache,
            use_cache=True,
            cache_implementation=None,
            do_sample=False,
            num_beams=1,
            max_new_tokens=room,
            streamer=streamer,
        )

    first, last, count = streamer.times[0], streamer.times[-1], len(streamer.times)
    speed = f", {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
    cut = " (the model's context is full)" if count == room < options.max_new_tokens else ""
    print(
        f"\nprompt: {prompt_tokens:,} tokens, {prompt_tokens / (first - start):.0f} tokens/s\n"
        f"answer: {count:,} tokens{speed}{cut}\n"
        f"cache:  {size_text(cache.stats().used_bytes)} in {format} "
        f"for {cache.get_seq_length():,} tokens",
        file=sys.stderr,
    )
