"""The token ids that a model was fed for one row. The same record serves for their marks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.int64]

# The id of a token that came as an embedding, or from a snapshot without ids.
UNKNOWN = -1
_MAX_UNREAD_PASSES = 64


class _Pass(NamedTuple):
    start: int
    tensor: Any  # [rows, tokens], of any framework
    row: int


class FedIds(NamedTuple):
    """An immutable record, which rows and forks share.

    An edit of the row need not reach it: a pass replaces all from its start on, and a reader says
    how many tokens the row has. Reading a tensor waits for its device, so that is put off.
    """

    read: Ids
    unread: tuple[_Pass, ...] = ()
    default: int = UNKNOWN
    """The value for a token of which nothing is recorded."""

    @classmethod
    def of(cls, ids: Any, default: int = UNKNOWN) -> FedIds:
        """A record that starts with these ids."""
        return cls(np.array(ids, np.int64), (), default)

    def with_pass(self, start: int, tensor: Any, row: int) -> FedIds:
        """The record after `tensor[row]` was fed at `start`. A tensor of None has defaults."""
        record = self
        if self.unread and self.unread[-1].start >= start:
            # A pass that was taken back is never read, as its graph may have failed.
            record = self._replace(unread=tuple(x for x in self.unread if x.start < start))
        elif len(self.unread) == _MAX_UNREAD_PASSES:
            # The newer half stays unread, as the device may still be computing it.
            half = _MAX_UNREAD_PASSES // 2
            older = self._replace(unread=self.unread[:half])
            record = FedIds(older.first(self.unread[half].start), self.unread[half:], self.default)
        return FedIds(record.read, (*record.unread, _Pass(start, tensor, row)), self.default)

    def first(self, count: int) -> Ids:
        """The ids of a row that has `count` tokens."""
        ids = np.full(count, self.default, np.int64)
        known = self.read[:count]
        ids[: len(known)] = known
        end = len(known)
        for start, tensor, row in self.unread:
            ids[start:end] = self.default
            is_needed = tensor is not None and start < count
            fed = tensor[row].tolist()[: count - start] if is_needed else []
            end = start + len(fed)
            ids[start:end] = fed
        return ids


def agreeing_length(fed: Ids, given: Ids) -> int:
    """How many first ids the two have in common. An unknown id agrees with any."""
    length = min(len(fed), len(given))
    differs = (fed[:length] != given[:length]) & (fed[:length] != UNKNOWN)
    return int(differs.argmax()) if differs.any() else length
