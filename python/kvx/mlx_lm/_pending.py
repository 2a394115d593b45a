"""The steps of a prompt cache that are in MLX's graph, and may not have run yet."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import Any

import mlx.core as mx

from .. import _core
from ._primitive import has_gpu, load_primitive


class Graph:
    """How the batches of one `kvx.Cache` use MLX's graph.

    Attributes:
        primitive: None if steps cannot be deferred.
        on_gpu: Whether they go into MLX's command buffers. If not, they run in its CPU stream.
    """

    def __init__(self, device: str) -> None:
        self.primitive = load_primitive()
        self.on_gpu = device == "metal" and has_gpu()
        # An MLX stream belongs to one thread, which alone can evaluate what is waiting for it.
        self._thread = threading.local()

    def note_use(self, steps: PendingSteps) -> Any:
        """Comes before each step that this thread adds, and returns its stream."""
        thread = self._thread
        stream = mx.default_stream(mx.gpu if self.on_gpu else mx.cpu)
        if not hasattr(thread, "stream"):
            thread.users = weakref.WeakSet()
        elif thread.stream != stream and self.on_gpu:
            # kvx cannot order two streams while one of them holds its work uncommitted.
            self.finish_all()
        thread.stream = stream
        thread.users.add(steps)
        return stream

    def finish_all(self) -> None:
        """Run this thread's steps, and wait for any that are running for a dropped batch."""
        if not hasattr(self._thread, "stream"):
            return
        for steps in list(self._thread.users):
            steps.finish_own()
        self._thread.users.clear()
        mx.synchronize(self._thread.stream)


class PendingSteps:
    """One batch's steps.

    Attributes:
        link: An array that stands for all of them, or None if there are none.
        failure: Why some steps that were added never ran, or "".
        has_room: Whether the present forward pass is sure of its memory, and so may be deferred.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._chain = _core.DeferredChain()
        self._lengths: dict[int, list[int]] = {}
        # It stays true only if an exception comes between `add` and `expect_lengths`.
        self._awaits_lengths = False
        # Those of the latest step.
        self._thread: threading.Thread | None = None
        self._stream: Any = None
        self.link: Any = None
        self.has_room = True
        self.failure = ""

    def lengths(self, layer: int) -> list[int] | None:
        """The rows' lengths once the steps have run, or None if those leave the layer alone.

        Steps that failed still count, so no length depends on when MLX comes to a failure.
        """
        if self._awaits_lengths:
            self.finish()
        return self._lengths.get(layer)

    def expect_lengths(self, layer: int, lengths: list[int]) -> None:
        """Comes after the steps of one layer have been added, or have run."""
        if self.link is not None:
            self._lengths[layer] = lengths
        self._awaits_lengths = False

    def notice_failure(self) -> None:
        """Set `failure` if a step has failed. This waits for nothing else."""
        if self.link is not None and self._chain.failure():
            self._forget_steps()

    def copy_failure(self, other: PendingSteps) -> None:
        """For a copy of a batch whose steps are finished."""
        self.failure = other.failure
        self._lengths = dict(other._lengths)

    def defer(
        self,
        target: _core.Batch | _core.Sequence,
        layer: int,
        *,
        counts: list[int] | None = None,
        causal: bool = True,
        scale: float | None = None,
        positions: Any = None,
    ) -> _core.DeferredStep:
        """Describe a step for `add`."""
        return self._chain.defer(target, layer, counts, causal, scale, positions)

    def add(self, step: _core.DeferredStep, inputs: dict[str, Any], value_dim: int) -> Any:
        """Add a step to the graph, and return its attention. That is None if MLX refuses it."""
        graph = self._graph
        assert graph.primitive is not None
        self._thread = threading.current_thread()
        self._stream = graph.note_use(self)
        self._awaits_lengths = True
        added = graph.primitive.add_step(step, inputs, value_dim, self.link, graph.on_gpu)
        if added is None:
            return None
        self.link, out = added
        return out

    def finish(self) -> None:
        """Run the steps. A failure is only noted, as `trim` must be able to get past it."""
        if self.link is None:
            return
        try:
            mx.eval(self.link)
        except (RuntimeError, ValueError) as error:
            if not self._are_own() and not self._chain.failure():
                raise RuntimeError(
                    "the cache has a forward pass that only another thread can evaluate. There, "
                    "call mx.eval([layer.state for layer in cache]) first."
                ) from error
            # Any that have not run must not do so later.
            self._chain.fail(str(error))
        self._forget_steps()

    def finish_own(self) -> None:
        """Like `finish`, but it leaves alone what another thread may still be adding to."""
        if self._are_own():
            self.finish()

    def _are_own(self) -> bool:
        return self._thread is threading.current_thread()

    def _forget_steps(self) -> None:
        self.link = None
        self._awaits_lengths = False
        self.failure = self._chain.failure()
        if not self.failure:
            self._lengths.clear()
        elif self._are_own():
            # MLX would raise the failure again in the stream's next evaluation.
            with suppress(RuntimeError):
                mx.synchronize(self._stream)
        self._chain.pass_on_warnings()
