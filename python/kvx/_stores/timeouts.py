"""Requests to a store that may hang."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from .failure import Access, StoreFailure, describe

_T = TypeVar("_T")

_REST_TIMEOUTS = 6  # a store that hung is left alone for this many times its timeout
_MAX_HUNG_REQUESTS = 16  # each holds a thread, and a write holds its chunks too


class Request(Generic[_T]):
    """Collects a store's answers on a daemon thread, as a call that hangs cannot be stopped.

    The timeout starts anew with each answer, so a slow store works however much it is asked.

    Attributes:
        was_slow_to_fail: Whether it failed after at least half of the timeout.
    """

    def __init__(self, access: Access, ask: Callable[[], Iterable[_T]], timeout: float) -> None:
        self.was_slow_to_fail = False
        self._access = access
        self._timeout = timeout
        self._answers: list[_T] = []
        self._failure_reason: str | None = None
        self._lacks_right = False
        self._last_answer_time = time.monotonic()
        self._is_abandoned = False
        self._done = threading.Event()
        thread = threading.Thread(
            target=self._run, args=[ask], name="kvx prefix store", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:  # the process may have no more threads, or is ending
            raise StoreFailure(access, describe(error)) from None

    def is_running(self) -> bool:
        return not self._done.is_set()

    def wait(self) -> list[_T]:
        try:
            while not self._done.wait(self._timeout - self._silent_seconds()):
                if self._silent_seconds() >= self._timeout:
                    self.was_slow_to_fail = True
                    raise StoreFailure(self._access, self._no_answer())
        finally:
            self._is_abandoned = True  # after a timeout or Ctrl-C, it stops at its next answer
        if self._failure_reason is not None:
            raise StoreFailure(self._access, self._failure_reason, lacks_right=self._lacks_right)
        return self._answers

    def _silent_seconds(self) -> float:
        return time.monotonic() - self._last_answer_time

    def _no_answer(self) -> str:
        return f"it gave no answer within {self._timeout:g} s"

    def _run(self, ask: Callable[[], Iterable[_T]]) -> None:
        try:
            for answer in ask():
                if self._is_abandoned:
                    break
                self._answers.append(answer)
                self._last_answer_time = time.monotonic()
        except BaseException as error:  # each client has errors of its own, as has asyncio
            self._note_error(error)
        finally:
            self._done.set()

    def _note_error(self, error: BaseException) -> None:
        self.was_slow_to_fail = self._silent_seconds() >= self._timeout / 2
        if self._silent_seconds() >= self._timeout:  # this is the client's own timeout
            self._failure_reason = self._no_answer()
        else:
            self._failure_reason = describe(error)
            self._lacks_right = isinstance(error, PermissionError)
        # The traceback is often in a cycle, which would hold the chunks until a garbage collection.
        error.__traceback__ = None


class Guard:
    """Starts requests, but none that would only wait for a store that has just hung.

    Each access rests by itself, so that a store whose writes hang still gives hits.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._resting_until: dict[Access, float] = {}
        self._hung: dict[Access, list[Request[Any]]] = {"find": [], "read": [], "write": []}

    def start(self, access: Access, ask: Callable[[], Iterable[_T]]) -> Callable[[], list[_T]]:
        """Begin a request, and return a function that waits for its answers."""
        if time.monotonic() < self._resting_until.get(access, 0):
            raise StoreFailure(access, "it did not answer a moment ago")
        self._hung[access] = [request for request in self._hung[access] if request.is_running()]
        if len(self._hung[access]) >= _MAX_HUNG_REQUESTS:
            raise StoreFailure(access, "earlier requests still hang")
        request = Request(access, ask, self._timeout)

        def wait() -> list[_T]:
            try:
                return request.wait()
            finally:
                if request.was_slow_to_fail:
                    self._resting_until[access] = time.monotonic() + _REST_TIMEOUTS * self._timeout
                    self._hung[access].append(request)

        return wait
