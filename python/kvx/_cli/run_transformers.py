"""kvx generate and kvx chat: loading a transformers model, and running it."""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

from ..transformers import Cache, match, publish  # first, as it explains a missing extra

# isort: split
import torch
import transformers

from .._bench.machine import torch_device
from .._frameworks import dtype_name
from ..transformers._host_adapter import ADAPTER
from . import answering, models
from .answering import PREFILL_CHUNK, Progress
from .conversation import ChatModel
from .errors import as_user_errors


class _Streamer(transformers.TextStreamer):
    """Prints the answer as it comes, and calls `on_token` for each of its tokens."""

    def __init__(self, tokenizer: Any, on_token: Callable[[], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_token = on_token

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._on_token()
        super().put(value)  # type: ignore[no-untyped-call]


def _load_model(options: argparse.Namespace) -> Any:
    device = torch_device(options.device or "cpu")
    dtype = options.dtype or ("float32" if device == "cpu" else "auto")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = models.load(load, options.model, dtype=dtype)
    model.set_attn_implementation("kvx")  # a model that cannot switch keeps its own
    return model.to(device)


def _prefill(model: Any, input_ids: torch.Tensor, cache: Cache, progress: Progress) -> None:
    """Feed all but the last chunk, which `generate` needs for its first logits."""
    for end in range(cache.get_seq_length() + PREFILL_CHUNK, input_ids.shape[1], PREFILL_CHUNK):
        model.base_model(input_ids[:, end - PREFILL_CHUNK : end], cache=cache, use_cache=True)
        progress.prompt_read_to(end)


def _quieten() -> None:
    transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def load_for_chat(options: argparse.Namespace) -> ChatModel:
    _quieten()
    tokenizer = models.load(transformers.AutoTokenizer.from_pretrained, options.model)
    model = _load_model(options)
    ends = model.generation_config.eos_token_id
    end_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    settings = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}

    @torch.inference_mode()
    def next_token(tokens: list[int], cache: Cache) -> int:
        ids = torch.tensor([tokens], device=model.device)
        return int(model(ids, cache=cache, use_cache=True, **settings).logits[0, -1].argmax())

    return ChatModel(ADAPTER, model, tokenizer, end_ids, next_token)


def answer(prompt: str, options: argparse.Namespace) -> None:
    _quieten()
    # All that can be refused is checked before the weights are loaded.
    config = models.load(transformers.AutoConfig.from_pretrained, options.model)
    with as_user_errors(ValueError):
        cache = Cache(config, **options.cache)
    context = models.causal_context(config, options.model)
    tokenizer = models.load(transformers.AutoTokenizer.from_pretrained, options.model)
    tokens = answering.encode(tokenizer, prompt)
    limit = answering.answer_limit(options, len(tokens), context)
    model = _load_model(options)
    input_ids = torch.tensor([tokens], device=model.device)

    progress = Progress(options, len(tokens), limit)
    if options.prefix_store:
        with as_user_errors(ValueError):
            cache = match(model, tokens, prefix_store=options.prefix_store, **options.cache)
    progress.begin_prompt(cache.get_seq_length())

    # The prompt is published from a copy, as windows will have freed it by the end of the answer.
    prompt_cache: Cache | None = None

    def on_token() -> None:
        nonlocal prompt_cache
        progress.got_token()
        if options.prefix_store and prompt_cache is None:
            prompt_cache = copy.deepcopy(cache)

    with torch.inference_mode():
        _prefill(model, input_ids, cache, progress)
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            cache=cache,
            use_cache=True,
            cache_implementation=None,
            do_sample=False,
            num_beams=1,
            max_new_tokens=limit,
            streamer=_Streamer(tokenizer, on_token),
        )
    if prompt_cache is not None:
        publish(prompt_cache, tokens)
        prompt_cache = None  # the report is on the answer's cache alone
    progress.report(cache.stats(), dtype_name(model.dtype), cache.get_seq_length())
