"""A shorter way to record the decode steps of a cache that shares nothing."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

import torch

from .._adapter.fed_ids import UNKNOWN
from .._adapter.origin import Origin

_MAX_STEPS = 256


class StepLog:
    """The ids of consecutive steps, which reach the rows' origins only when those are needed.

    Reading a whole call would show in a small model's step. Such a cache needs only the ids, to
    notice an answer that has been edited.

    Attributes:
        forward_code: The `forward` that took the ids in the last pass that was read whole. It is
            None if every pass must be read whole.
    """

    def __init__(self) -> None:
        self.forward_code: CodeType | None = None
        self._start = 0
        self._steps: list[torch.Tensor] = []

    def continues_at(self, start: int) -> bool:
        """Whether a step at that position can be added without `merged_into` first."""
        count = len(self._steps)
        return count == 0 or (start == self._start + count and count < _MAX_STEPS)

    def add(self, rows: int, start: int) -> bool:
        """Note the running step's ids, and say whether they were found."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self.forward_code:
            frame = frame.f_back
        ids = None if frame is None else frame.f_locals.get("input_ids")
        if type(ids) is not torch.Tensor or ids.shape != (rows, 1):
            return False
        if not self._steps:
            self._start = start
        # The caller may write its next ids into the same tensor.
        self._steps.append(ids.clone())
        return True

    def merged_into(self, origins: list[Origin]) -> list[Origin]:
        """The origins with the logged steps, after which the log is empty."""
        if not self._steps:
            return origins
        ids = torch.cat(self._steps, 1)
        self._steps = []
        marks = torch.full(ids.shape, UNKNOWN)
        return [
            origin.cut(self._start).with_pass(self._start, ids, marks, row)
            for row, origin in enumerate(origins)
        ]
