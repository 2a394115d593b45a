"""kvx generate and kvx chat: loading an mlx-lm model, and running it."""

from __future__ import annotations

import argparse
import copy
from typing import Any

from ..mlx_lm import make_prompt_cache, match, publish  # first, as it explains a missing extra

# isort: split
import mlx.core as mx
import mlx_lm

from ..mlx_lm._host_adapter import ADAPTER
from ..mlx_lm._layers import Layer
from ..mlx_lm._stock import flatten
from ..mlx_lm._trace import trace_layout
from . import answering, models
from .conversation import ChatModel
from .errors import as_user_errors


def _load(options: argparse.Namespace) -> tuple[Any, Any, Any]:
    model, tokenizer, config = models.load(mlx_lm.load, options.model, return_config=True)
    if options.dtype or mx.default_device() == mx.cpu:
        model.set_dtype(getattr(mx, options.dtype or "float32"))
    return model, tokenizer, config


def load_for_chat(options: argparse.Namespace) -> ChatModel:
    model, tokenizer, _ = _load(options)

    def next_token(tokens: list[int], cache: list[Any]) -> int:
        return int(model(mx.array([tokens]), cache=cache)[0, -1].argmax().item())

    return ChatModel(ADAPTER, model, tokenizer, set(tokenizer.eos_token_ids), next_token)


def answer(prompt: str, options: argparse.Namespace) -> None:
    model, tokenizer, config = _load(options)
    tokens = answering.encode(tokenizer, prompt)
    text_config = config.get("text_config", config)
    context = text_config.get("max_position_embeddings", text_config.get("n_positions"))
    limit = answering.answer_limit(options, len(tokens), context)

    progress = answering.Progress(options, len(tokens), limit)
    with as_user_errors(ValueError):
        # This refuses a model for which make_prompt_cache would return mlx-lm's own cache.
        layout = trace_layout("generate", model)
        if options.prefix_store:
            cache = match(model, tokens, prefix_store=options.prefix_store, **options.cache)
        else:
            cache = make_prompt_cache(model, **options.cache)
    layer = next(entry for entry in flatten(cache) if isinstance(entry, Layer))
    reused = layer.size()
    progress.begin_prompt(reused)

    # The prompt is published from a copy, as windows will have freed it by the end of the answer.
    prompt_cache = None
    for response in mlx_lm.stream_generate(
        model,
        tokenizer,
        tokens[reused:],
        max_tokens=limit,
        prompt_cache=cache,
        prefill_step_size=answering.PREFILL_CHUNK,
        prompt_progress_callback=lambda done, _total: progress.prompt_read_to(reused + done),
    ):
        progress.got_token()
        if options.prefix_store and prompt_cache is None:
            prompt_cache = copy.deepcopy(cache)
        print(response.text, end="", flush=True)
    print()
    if prompt_cache is not None:
        publish(prompt_cache, tokens)
    progress.report(layer.stats(), layout.dtype[0], layer.size())
