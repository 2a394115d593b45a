"""kvx chat: a conversation whose only memory is a shifted cache."""

from __future__ import annotations

import argparse
import bisect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _core
from .._adapter.adapter import Adapter
from .._adapter.model_cache import Options
from .._adapter.shift import UnshiftableError
from . import answering
from .chat import DEFAULT_WINDOW, REMEMBERED
from .errors import UserError
from .text import size_text

# A message is fed in chunks of this many tokens, for which the cache needs room beside its window.
_CHUNK = 128
_LEAST_WINDOW = 32
_USABLE_SHARE = 0.9  # of the memory limit, which also pays for tables and for whole pages
# These stand for a message and for an answer in a template.
_MESSAGE = "\ue000"
_ANSWER = "\ue001"


class ChatModel(NamedTuple):
    """A model of either framework."""

    adapter: Adapter[Any, Any, Any]
    model: Any
    tokenizer: Any
    end_ids: set[int]
    next_token: Callable[[list[int], Any], int]
    """Feeds tokens to a cache, and returns the likeliest to follow."""


class _Template:
    """Gives the tokens of one turn at a time, as earlier turns are not kept as text."""

    def __init__(self, tokenizer: Any, options: argparse.Namespace) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{options.model} has no chat template. Choose an instruct model.")
        self._tokenizer = tokenizer
        self._has_system = options.system is not None
        try:
            self.opening = answering.encode_within(tokenizer, self._opening, options.system or "")
            self.turn("", is_first=False)
        except Exception as error:  # A template may raise anything, such as for a system prompt.
            raise UserError(f"the chat template of {options.model} fails: {error}") from None

    def _render(self, system: str, *turns: str) -> str:
        messages = [{"role": "system", "content": system}] if self._has_system else []
        for index, content in enumerate(turns):
            messages.append({"role": "assistant" if index % 2 else "user", "content": content})
        return answering.render(self._tokenizer, messages)

    def _opening(self, system: str) -> str:
        """All that comes before the first message."""
        return self._render(system, _MESSAGE).rpartition(_MESSAGE)[0]

    def turn(self, message: str, is_first: bool) -> list[int]:
        """The tokens from the opening, or from the last answer's text, to the next answer's."""
        if is_first:
            before, after = "", self._render("", _MESSAGE).rpartition(_MESSAGE)[2]
        else:
            _, rest = self._render("", "Hello", _ANSWER, _MESSAGE).split(_ANSWER)
            before, after = rest.split(_MESSAGE)
        return answering.encode_within(self._tokenizer, lambda x: before + x + after, message)

    def ending(self) -> list[int]:
        """The tokens after a message."""
        return self.turn("", is_first=True)


class Conversation:
    def __init__(self, chat_model: ChatModel, options: argparse.Namespace) -> None:
        self._chat_model = chat_model
        self._options = options
        self._template = _Template(chat_model.tokenizer, options)
        adapter, model = chat_model.adapter, chat_model.model
        cache_options: Options = {"device": options.device, "memory_limit": options.memory_limit}
        if options.format is not None:
            cache_options |= options.format.options
        if options.resume is not None:  # With the id, no save reads the weights again.
            cache_options["model_id"] = adapter.model_id(model)
        self._is_first = not options.is_resumed
        if options.is_resumed:
            cache_options["window"] = options.window
            self._cache = adapter.load(model, options.resume, cache_options)
        else:
            self._cache = self._new_cache(cache_options)

    def _new_cache(self, options: Options) -> Any:
        adapter, model = self._chat_model.adapter, self._chat_model.model
        layout = adapter.layout("chat", model)
        # A model whose every layer has a window never overflows.
        if self._options.window or not all(spec.window for spec in layout.layers):
            options = self._with_window(layout, options)
        model_cache = adapter.make_cache(layout, options)
        return adapter.wrap(model, model_cache, model_cache.cache.sequence(), None)

    def _with_window(self, layout: Any, options: Options) -> Options:
        adapter, model = self._chat_model.adapter, self._chat_model.model
        sinks = max(len(self._template.opening), 1)
        room = (layout.context_length or DEFAULT_WINDOW) - sinks
        asked = self._options.window
        if room < (asked or _LEAST_WINDOW):
            raise UserError(
                f"the system prompt has {sinks:,} tokens, and leaves the window {max(room, 0):,} "
                f"of the model's context. Shorten {'--window' if asked else '--system'}."
            )
        window = asked or min(room, DEFAULT_WINDOW)
        options = options | {"window": window, "sink_tokens": sinks, "shift": True}
        try:
            options = adapter.with_ropes("chat", model, layout, options)
        except UnshiftableError as error:
            raise UserError(
                f"{self._options.model} cannot go on without end, because {error.reason}. Choose "
                "another --model."
            ) from None
        limit = options["memory_limit"]
        if limit is None:
            return options

        def needed_bytes(tokens: int) -> float:
            unlimited = options | {"memory_limit": None, "max_rollback": 2 * _CHUNK}
            cache = adapter.make_cache(layout, unlimited | {"window": tokens}).cache
            return _core.steady_bytes(cache._native, 2**30) / _USABLE_SHARE

        least = asked or _LEAST_WINDOW
        fitting = bisect.bisect_right(range(least, window + 1), limit, key=needed_bytes)
        if fitting == 0:
            raise UserError(
                f"a window of {least:,} tokens needs {size_text(needed_bytes(least))}. Raise "
                "--memory-limit, or choose a smaller --format."
            )
        return options | {"window": least + fitting - 1}

    def _read(self, tokens: list[int], stop: threading.Event) -> None:
        for start in range(0, len(tokens), _CHUNK):
            if stop.is_set():
                return
            self._chat_model.next_token(tokens[start : start + _CHUNK], self._cache)

    def answer(self, message: str, stop: threading.Event) -> Iterator[str]:
        """Yields the answer's text as it comes. `stop` ends it, or cuts a long message short."""
        model = self._chat_model
        tokens = self._template.turn(message, self._is_first)
        # The opening and the end of a turn are always read, so that the next turn finds its form.
        whole_start = len(self._template.opening) if self._is_first else _CHUNK
        if self._is_first:
            tokens = self._template.opening + tokens
        self._is_first = False
        last = max(len(tokens) - max(_CHUNK, len(self._template.ending())), 0)
        self._read(tokens[: min(whole_start, last)], threading.Event())
        self._read(tokens[whole_start:last], stop)
        token = model.next_token(tokens[last:], self._cache)

        answer: list[int] = []
        shown = 0
        while token not in model.end_ids and len(answer) < self._options.max_new_tokens:
            if stop.is_set():
                return
            answer.append(token)
            # A character may take several tokens.
            text = model.tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")
            yield text[shown:]
            shown = max(shown, len(text))
            token = model.next_token([token], self._cache)

    def save(self) -> None:
        given = {name: getattr(self._options, name) for name in REMEMBERED}
        metadata = {f"chat.{name}": text for name, text in given.items() if text is not None}
        metadata["chat.version"] = "1"
        model = self._chat_model
        model.adapter.save(model.model, self._cache, self._options.resume, None, metadata)
