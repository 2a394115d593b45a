"""kvx generate: loading an mlx-lm model, and running it."""

from __future__ import annotations

import argparse
import copy

from ..mlx_lm import make_prompt_cache, match, publish  # first, as it explains a missing extra

# isort: split
import mlx.core as mx
import mlx_lm

from ..mlx_lm._cache import Layer
from . import answering


def answer(prompt: str, options: argparse.Namespace) -> None:
    model, tokenizer, config = answering.load(mlx_lm.load, options.model, return_config=True)
    if options.dtype or mx.default_device() == mx.cpu:
        model.set_dtype(getattr(mx, options.dtype or "float32"))
    words = answering.encode(tokenizer, prompt)
    settings = config.get("text_config", config)
    context = settings.get("max_position_embeddings", settings.get("n_positions"))
    room = answering.room(options, len(words), context)
    clock = answering.Clock()
    with answering.refusals():
        if options.prefix_store:
            cache = match(model, words, prefix_store=options.prefix_store, **options.cache)
            clock.reused = cache[0].offset
        else:
            cache = make_prompt_cache(model, **options.cache)

    def progress(done: int, total: int) -> None:
        if total - done > answering.PREFILL_CHUNK:
            answering.show_progress(clock.reused + done, len(words))

    prompt_only = None  # by the end of the answer, windows have freed the prompt
    for response in mlx_lm.stream_generate(
        model,
        tokenizer,
        words[clock.reused :],
        max_tokens=room,
        prompt_cache=cache,
        prefill_step_size=answering.PREFILL_CHUNK,
        prompt_progress_callback=progress,
    ):
        clock.tick()
        if options.prefix_store and prompt_only is None:
            prompt_only = copy.deepcopy(cache)
        print(response.text, end="", flush=True)
    print()
    if prompt_only is not None:
        publish(prompt_only, words)
    layer = next(own for own in cache if isinstance(own, Layer))
    format = options.format.name if options.format else layer._rows.pool.layers[0].dtype
    clock.report(options, len(words), room, layer.stats(), format, layer.size())
