"""What a compiled graph reads of a batch each time that it is called."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from .._handles import number_of
from .._tracing import real_tensor

# torch compiles a graph of its own for a size of 0, and another for 1.
LENGTH_OFFSET = 2
ANY_EDIT = -1


class GraphInputs:
    """Tracing changes `further`, and torch repeats that after each run. `refresh` undoes it.

    Attributes:
        handle: The batch's number and its edit count.
        lasting_handle: The number and `ANY_EDIT`, for a program that will outlast edits.
        length: An empty tensor. Its first size, less `LENGTH_OFFSET`, is the tokens that every
            layer has. torch lets a size vary, but would compile anew for a global's integer.
        further: Each layer's tokens beyond those.
    """

    handle: torch.Tensor
    length: torch.Tensor
    further: tuple[int, ...]

    def __init__(self, number: int) -> None:
        self._number = number
        self.lasting_handle = real_tensor([number, ANY_EDIT])
        self._edit_count: int | None = None
        self._length: int | None = None

    def refresh(self, batch: Any) -> None:
        """torch reads each input several times in a call, so tensors are made only on a change."""
        # The first tokens may replace the rows, which counts as an edit.
        edit_count = batch.edit_count if batch.layer_lengths[0] else ANY_EDIT
        if edit_count != self._edit_count:
            self._edit_count = edit_count
            self.handle = real_tensor([self._number, edit_count])
        length = min(batch.layer_lengths)
        if length != self._length:
            self._length = length
            self.length = real_tensor(np.empty((length + LENGTH_OFFSET, 0)))
            torch._dynamo.maybe_mark_dynamic(self.length, 0)
        self.further = tuple([own - length for own in batch.layer_lengths])


_inputs: WeakKeyDictionary[object, GraphInputs] = WeakKeyDictionary()


def current_inputs(batch: Any) -> GraphInputs:
    inputs = _inputs.get(batch)
    if inputs is None:
        inputs = _inputs.setdefault(batch, GraphInputs(number_of(batch)))
    inputs.refresh(batch)
    return inputs
