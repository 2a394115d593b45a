"""mlx-lm's own server, with a pool in place of its list of prompt caches."""

from __future__ import annotations

import itertools
import json
import logging
import sys
import weakref
from http import HTTPStatus
from typing import Any

import numpy as np
from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache

from .._adapter.model_cache import Options
from .._adapter.pool import Request, SharedPool
from .._adapter.stops import Span
from .._core import CacheFullError
from ._cache import make_prompt_cache
from ._host_adapter import ADAPTER


def _image_spans(tokens: list[int]) -> list[Span]:
    """The server puts one negative id in place of all tokens of an image."""
    spans = []
    start = 0
    for token, run in itertools.groupby(tokens):
        end = start + len(list(run))
        if token < 0:
            spans.append((start, end))
        start = end
    return spans


class PooledPromptCache(LRUPromptCache):  # type: ignore[misc]
    """The server's list of prompt caches, served from a pool.

    For a model that cannot share prefixes, or has a draft model, it acts as mlx-lm's own list.
    """

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._pool: SharedPool[Any, Any, Any] | None = None

    def use_model(self, model: Any, draft_model: Any) -> None:
        """Make a pool for the model that the server has loaded. None drops the pool."""
        self._pool = None
        if model is None:
            return
        pool = SharedPool(ADAPTER, model, self._options)
        reason = pool.memory().why_unshared if draft_model is None else "it has a draft model"
        if reason is None:
            self._pool = pool
            return
        logging.warning("kvx leaves reuse to mlx-lm's own prompt cache, because %s.", reason)
        model.make_cache = lambda: make_prompt_cache(model, **self._options)

    @property
    def nbytes(self) -> int:
        return int(super().nbytes) + (0 if self._pool is None else self._pool.stats().used_bytes)

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        if self._pool is None:
            return super().fetch_nearest_cache(model, tokens)  # type: ignore[no-any-return]
        memory = self._pool.memory()
        if self._pool.why_unshared(memory, len(tokens)):
            return self._pool.empty_cache(memory), tokens
        request = Request(self._pool, memory, np.array(tokens), None, _image_spans(tokens))
        return request.cache, tokens[request.held :]

    def insert_cache(self, model: Any, tokens: list[int], prompt_cache: Any, **kind: Any) -> None:
        if self._pool is None:
            super().insert_cache(model, tokens, prompt_cache, **kind)
            return
        memory = self._pool.memory()
        is_in_pool = ADAPTER.unwrap("publish", prompt_cache).model_cache is memory.model_cache
        if is_in_pool and not self._pool.why_unshared(memory, len(tokens)):
            self._pool.publish(memory, prompt_cache, 0, np.array(tokens), None)


class _Generator(server.ResponseGenerator):  # type: ignore[misc]
    """Fails the running requests when the pool is full, and goes on. mlx-lm's own would end."""

    def __init__(self, *arguments: Any) -> None:
        self._taken: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(*arguments)

    def _next_request(self, timeout: float | None = None) -> Any:
        request = super()._next_request(timeout)
        if request is not None:
            self._taken.add(request[0])
        return request

    def _generate(self) -> None:
        while True:
            try:
                super()._generate()
                return
            except CacheFullError as error:
                # A new error has no traceback, which would keep the failed batch's blocks.
                for answers in list(self._taken):
                    answers.put(CacheFullError(str(error)))
                self._taken.clear()


def _reporting_a_full_pool(handle_completion: Any) -> Any:
    def handle(handler: Any, *arguments: Any) -> None:
        try:
            handle_completion(handler, *arguments)
        except CacheFullError as error:
            logging.error("%s", error)
            body = json.dumps({"error": str(error)})
            if handler.stream:
                body = f"data: {body}\n\n"
            else:
                # The buffered headers report a success, but have not been sent yet.
                handler._headers_buffer.clear()
                handler._set_completion_headers(HTTPStatus.SERVICE_UNAVAILABLE)
                handler.end_headers()
            handler.wfile.write(body.encode())

    return handle


def serve(arguments: list[str], options: Options) -> None:
    """Run the server with those arguments of its own, until the process ends."""
    prompt_cache = PooledPromptCache(options)

    class Provider(server.ModelProvider):  # type: ignore[misc]
        def reset(self) -> None:
            prompt_cache.use_model(None, None)
            super().reset()

        def _load(self, *paths: Any) -> None:
            super()._load(*paths)
            try:
                prompt_cache.use_model(self.model, self.draft_model)
            except ValueError:
                self.reset()
                raise

    server.ModelProvider = Provider
    server.ResponseGenerator = _Generator
    server.APIHandler.handle_completion = _reporting_a_full_pool(
        server.APIHandler.handle_completion
    )
    server.LRUPromptCache = lambda _size: prompt_cache
    sys.argv = ["kvx serve --", *arguments]
    server.main()
