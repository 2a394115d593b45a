"""kvx.mlx_lm.Pool."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.generate import generation_stream

from .._adapter.fed_ids import Ids
from .._adapter.pool import Request, SharedPool, warn_of_no_reuse
from .._arguments import Path, Salt, salt_bytes, token_ids
from .._cache import Stats
from . import _stock
from ._host_adapter import ADAPTER

_PREFILL_TOKENS = 2048  # mlx-lm's own default


def _encode(tokenizer: Any, prompt: Any) -> Ids:
    if isinstance(prompt, str):
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_start)
    return np.array(token_ids("generate", prompt))


def _keys_of(embeddings: Any) -> Ids:
    """A hash of each token's embedding, as a number that no token has for its id."""
    rows = np.array(embeddings.astype(mx.float32))
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(digests, np.int64) | np.iinfo(np.int64).min


def _process_after(earlier: Any, processor: Any, tokens: Any, logits: Any) -> Any:
    return processor(mx.concatenate([earlier.astype(tokens.dtype), tokens]), logits)


class _Feeder:
    """Runs a model on parts of a prompt, as mlx-lm does."""

    def __init__(self, model: Any, cache: list[Any], ids: Ids, settings: dict[str, Any]) -> None:
        self._model = model
        self._cache = cache
        self._ids = ids
        self._settings = settings

    def __call__(self, start: int, stop: int) -> None:
        step = self._settings.get("prefill_step_size", _PREFILL_TOKENS)
        embeddings = self._settings.get("input_embeddings")
        with mx.stream(self._settings.get("stream", generation_stream)):
            for first in range(start, stop, step):
                part = slice(first, min(first + step, stop))
                given = {} if embeddings is None else {"input_embeddings": embeddings[None, part]}
                self._model(mx.array(self._ids[None, part], mx.int32), cache=self._cache, **given)
                mx.eval([layer.state for layer in self._cache])


class Pool:
    """One memory budget and one set of prefixes for all of a model's requests.

    Threads may share a pool. It reads the model's weights once, and again only after they have
    changed.

    Args:
        model: The model that `mlx_lm.load` returns.
        **options: Those of `kvx.Cache`. The format and the device are by default the model's, and
            the precision is "fast" for a quantized format.

    Raises:
        TypeError: `model` is not an MLX model, or an option is unknown or of a wrong type.
        ValueError: An option has a wrong value, or kvx can hold none of the model's layers.

    Example:
        pool = kvx.mlx_lm.Pool(model, format="int8", memory_limit="2GiB")
        text = pool.generate(tokenizer, prompt, max_tokens=100)
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._shared = SharedPool(ADAPTER, model, options)

    def generate(self, tokenizer: Any, prompt: Any, *, salt: Salt = None, **settings: Any) -> str:
        """Do what `mlx_lm.generate` does, but reuse what the pool has of the prompt, and add to it.

        Args:
            tokenizer: The model's.
            prompt: Text, or ids. Give all of it.
            salt: Only requests with the same salt share prefixes. Give each tenant its own.
            **settings: Those of `mlx_lm.generate`, without `prompt_cache` or `max_kv_size`.

        Returns:
            The answer.

        Raises:
            ValueError: The prompt is empty, or one of those two settings is given.
            kvx.CacheFullError: The running requests do not fit within `memory_limit`.
        """
        is_verbose = settings.pop("verbose", False)
        pieces = []
        for response in self.stream_generate(tokenizer, prompt, salt=salt, **settings):
            pieces.append(response.text)
            if is_verbose:
                print(response.text, end="\n" if response.finish_reason else "", flush=True)
        return "".join(pieces)

    def stream_generate(
        self, tokenizer: Any, prompt: Any, *, salt: Salt = None, **settings: Any
    ) -> Iterator[Any]:
        """Like `generate`, token by token. What it has yielded is published when it is closed.

        Args:
            tokenizer, prompt, salt, **settings: As for `generate`, without `verbose`.

        Returns:
            An iterator of mlx-lm's `GenerationResponse`s.

        Raises:
            ValueError: The prompt is empty, or a setting that the pool replaces is given.
        """
        _check(salt, settings)
        ids = _encode(tokenizer, prompt)
        request, cache = self._start(ids, salt, settings, is_in_batch=False)
        held = 0 if request is None else request.held
        if (embeddings := settings.get("input_embeddings")) is not None:
            settings["input_embeddings"] = embeddings[held:]
        caches = cache
        if (draft := settings.get("draft_model")) is not None:
            draft_cache = _stock.stock_caches(draft)
            _Feeder(draft, draft_cache, ids, settings)(0, held)
            caches = cache + draft_cache
        elif settings.get("logits_processors"):
            # mlx-lm shows them only the part of the prompt that it is given.
            earlier = mx.array(ids[:held], mx.int32)
            settings["logits_processors"] = [
                functools.partial(_process_after, earlier, x) for x in settings["logits_processors"]
            ]
        responses = mlx_lm.stream_generate(
            self._shared.model, tokenizer, ids[held:].tolist(), prompt_cache=caches, **settings
        )
        return _publishing(responses, request, has_drafts=draft is not None)

    def batch_generate(
        self, tokenizer: Any, prompts: Any, *, salt: Salt = None, **settings: Any
    ) -> Any:
        """Do what `mlx_lm.batch_generate` does, but reuse what the pool has of each prompt.

        Args:
            tokenizer, salt: As for `generate`.
            prompts: A list of texts, or of lists of ids.
            **settings: Those of `mlx_lm.batch_generate`, without `prompt_caches` or `max_kv_size`.

        Returns:
            mlx-lm's `BatchResponse`.

        Raises:
            ValueError: A prompt is empty, or one of those two settings is given.
            kvx.CacheFullError: The running requests do not fit within `memory_limit`.
        """
        _check(salt, settings)
        rows = [_encode(tokenizer, prompt) for prompt in prompts]
        started = [self._start(ids, salt, settings, is_in_batch=True) for ids in rows]
        rests = [
            ids[request.held if request else 0 :].tolist()
            for ids, (request, _) in zip(rows, started, strict=True)
        ]
        response = mlx_lm.batch_generate(
            self._shared.model,
            tokenizer,
            rests,
            prompt_caches=[cache for _, cache in started],
            **settings | {"return_prompt_caches": True, "return_token_ids": True},
        )
        for row, (request, _) in enumerate(started):
            if request is not None:
                request.publish_answer(response.caches[row], 0, response.token_ids[row])
        if not settings.get("return_prompt_caches"):
            response.caches = None
        if not settings.get("return_token_ids"):
            response.token_ids = None
        return response

    def _start(
        self, ids: Ids, salt: Salt, settings: dict[str, Any], is_in_batch: bool
    ) -> tuple[Request | None, list[Any]]:
        """A prompt's request, if it can share, and its cache."""
        shared = self._shared
        embeddings = settings.get("input_embeddings")
        keys = ids if embeddings is None else _keys_of(embeddings)
        if len(keys) == 0:
            raise ValueError("generate: the prompt is empty. Give at least one token.")
        memory = shared.memory()
        reason = shared.why_unshared(memory, len(keys))
        if is_in_batch and settings.get("logits_processors"):
            reason = "a batch's logits processors would not see the reused tokens"
        if reason:
            warn_of_no_reuse(reason, stacklevel=4)
            return None, shared.empty_cache(memory)
        request = Request(shared, memory, keys, salt)
        request.read_prompt(_Feeder(shared.model, request.cache, ids, settings), is_in_batch)
        return request, request.cache

    def match(self, tokens: Any, *, salt: Salt = None) -> list[Any]:
        """Do what `kvx.mlx_lm.match` does, within the pool. `publish` takes the result.

        Args:
            tokens: The prompt's ids, [tokens] or [1, tokens].
            salt: Only prefixes that were published with the same salt match.

        Returns:
            A prompt cache with one row, which holds the first `cache[0].offset` tokens.

        Raises:
            TypeError: `tokens` is not one list of ids.
            ValueError: The model can share no prefix.
        """
        return self._shared.match(tokens, salt)

    def load(self, path: Path) -> list[Any]:
        """Do what `kvx.mlx_lm.load` does, within the pool.

        Args:
            path: A snapshot in the pool's formats.

        Returns:
            A prompt cache with one row, which holds the snapshot's tokens.

        Raises:
            kvx.SnapshotError: The file is missing or damaged, or is for another model or format.
            ValueError: No snapshot can hold all of the model's state.
        """
        return self._shared.load(path)

    def stats(self) -> Stats:
        """Report the memory in use.

        Returns:
            The figures for all requests and prefixes. `prefix_hit_tokens` counts what was reused.
        """
        return self._shared.stats()


def _check(salt: Salt, settings: dict[str, Any]) -> None:
    salt_bytes("generate", salt)
    for name in "prompt_cache", "prompt_caches":
        if settings.pop(name, None) is not None:
            raise ValueError(f"generate: {name} is given, but a pool has its own. Leave it out.")
    if settings.get("max_kv_size") is not None:
        raise ValueError("generate: max_kv_size is given. Give the Pool a window instead.")


def _publishing(responses: Any, request: Request | None, has_drafts: bool) -> Iterator[Any]:
    answer: list[int] = []

    def publish() -> None:
        if request is not None:
            # A rejected draft may stand in place of the last token.
            request.publish_answer(request.cache, 0, answer[:-1] if has_drafts else answer)

    try:
        with closing(responses):
            for response in responses:
                answer.append(response.token)
                yield response
    except GeneratorExit:
        publish()
        raise
    publish()
