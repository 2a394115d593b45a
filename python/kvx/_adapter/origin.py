"""Where a row's keys came from, so that they are filed only under what made them."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np

from .._sequence import Sequence
from .calls import Doubt, ModelCall
from .fed_ids import UNKNOWN, FedIds, Ids, agreeing_length
from .host import Host
from .maker import Maker
from .prefixes import PrefixScope
from .repeats import MIN_REPEATED_IDS, repeats_held_ids, restarts_prompt

_CHANGED_MODEL = "the model's weights, adapters or settings have changed since the cache was made"
_NO_MARKS = FedIds.of([], default=0)


class Origin(NamedTuple):
    """The history of one row. It is immutable, so forks share it.

    Like `FedIds`, it may go on past the row's end, and the next forward pass cuts that off.
    """

    ids: FedIds = FedIds.of([])
    maker: Maker | None = None
    """The model that the keys belong to. An ordinary cache learns it from its first pass."""
    is_bound: bool = False
    """Whether `match` or `load` chose the maker, which then holds even if the row is emptied."""
    marks: FedIds = _NO_MARKS
    """For each token, 0 or a number that stands for its padding, position, type or embedding."""
    reused: int = 0
    """How many first tokens came from `match` or `load`."""
    scope: PrefixScope | None = None
    """What the row may publish, if it came from `match`."""
    other_inputs: Doubt | None = None
    """The first token that depends on more than the ids. A salt can stand for that."""
    other_model: Doubt | None = None
    """The first token that the maker did not make."""
    prompt_end: Sequence | None = None
    """A fork from the end of a matched prompt, whose windows `publish` will need."""

    @classmethod
    def of_reused(cls, count: int, ids: Any, maker: Maker, scope: PrefixScope | None) -> Origin:
        """The origin of `count` tokens from `match`, which has a scope, or from `load`."""
        # Only a prefix without a salt is sure to follow from its ids alone.
        is_plain = scope is not None and not scope.salt
        marks = FedIds.of([] if is_plain else [UNKNOWN] * count, default=0)
        return cls(FedIds.of(ids), maker, is_bound=True, marks=marks, reused=count, scope=scope)

    def cut(self, length: int) -> Origin:
        """The origin of the row's first tokens."""
        if self.prompt_end is not None and length < len(self.prompt_end):
            return self._replace(prompt_end=None).cut(length)
        has_doubts = self.other_inputs is not None or self.other_model is not None
        if length > 0 and self.reused <= length and not has_doubts:
            return self
        return self._replace(
            maker=self.maker if length > 0 or self.is_bound else None,
            reused=min(self.reused, length),
            other_inputs=_before(self.other_inputs, length),
            other_model=_before(self.other_model, length),
        )

    def with_pass(self, start: int, ids: Any, marks: Any, row: int) -> Origin:
        """The origin after one row of these ids and marks was fed at `start`."""
        return self._replace(
            ids=self.ids.with_pass(start, ids, row), marks=self.marks.with_pass(start, marks, row)
        )

    def check_ids(self, operation: str, ids: Ids, length: int) -> None:
        """Raise ValueError if a row of that length was fed other ids than these first ones."""
        fed = self.ids.first(length)
        position = agreeing_length(fed, ids)
        if position < min(length, len(ids)):
            raise ValueError(
                f"{operation}: token {position} has the id {ids[position]}, but the model was fed "
                f"{fed[position]} there. Pass the ids that the cache was filled with."
            )

    def shareable_count(self, count: int) -> int:
        """How many of the first `count` tokens may be published. It warns if that is fewer."""
        assert self.scope is not None and self.maker is not None
        doubts = [self.other_model]
        if not self.scope.salt:
            marked = np.flatnonzero(self.marks.first(count))
            input_doubts = [self.other_inputs]
            if len(marked) > 0:
                reason = "the model was fed padding, positions, token types or embeddings"
                input_doubts.append(Doubt(int(marked[0]), reason))
            for position, reason in filter(None, input_doubts):
                doubts.append(Doubt(position, f"{reason}. Give match a salt that stands for that"))
        if self.maker.changed_unseen():
            doubts.append(Doubt(self.reused, _CHANGED_MODEL))
        first = min(filter(None, doubts), default=None)
        if first is None or first.position >= count:
            return count
        message = f"kvx publishes only {first.position} of {count} tokens, because {first.reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return first.position

    def check_saveable(self, length: int, unnamed_model: Any) -> None:
        """Raise ValueError unless one model made a row of that length.

        Args:
            length: The row's tokens.
            unnamed_model: The model whose id the snapshot will get, if the cache has none.
        """
        origin = self.cut(length)
        maker = origin.maker
        if maker is None:
            return
        if origin.other_model is not None:
            reason = origin.other_model.reason
        elif unnamed_model is not None and not _has_made(maker, unnamed_model):
            reason = "this is not the model that filled the cache, or it has changed since"
        elif length > origin.reused and maker.changed_unseen():
            reason = _CHANGED_MODEL
        else:
            return
        raise ValueError(
            f"save: the keys would be filed under a model that did not make them, because {reason}."
            " Fill a new cache, and save that before the model changes."
        )


def _before(doubt: Doubt | None, length: int) -> Doubt | None:
    return doubt if doubt is not None and doubt.position < length else None


def _has_made(maker: Maker, model: Any) -> bool:
    """Whether the model is, wraps or equals the one that ran, and that one is as it was."""
    ran = maker.reference()
    if ran is None:
        return maker.confirmed_by(model) is not None
    if maker.confirmed_by(ran) is None:
        return False
    reader = maker.reader
    if reader.contains(model, ran) or reader.contains(ran, model):
        return True
    return reader.model_id(model) == reader.model_id(ran)


class PassRecorder:
    """Adds one forward pass to the origins of its rows. It reads the model once for all rows."""

    def __init__(self, host: Host, call: ModelCall | None, new: int) -> None:
        self._host = host
        self._call = call
        self._new = new
        self._first_maker: Maker | None = None
        self._quick_states: dict[int, int] = {}

    def record(self, origin: Origin, row: int, start: int) -> Origin:
        """The origin of a row that has `start` tokens, once it has those of the pass too.

        Raises:
            ValueError: The pass cannot go on from the row's tokens.
        """
        origin = origin.cut(start)
        call = self._call
        if call is None:
            ids = marks = None
        else:
            ids, marks = call.ids, call.marks
            if ids is not None:
                self._check_not_fed_again(origin, ids, row, start)
            if origin.other_model is None:
                origin = self._with_maker(origin, call, start)
            if origin.scope is not None:
                origin = self._with_inputs(origin, call, start)
        return origin.with_pass(start, ids, marks, row)

    def _with_maker(self, origin: Origin, call: ModelCall, start: int) -> Origin:
        if origin.maker is None:
            self._first_maker = self._first_maker or Maker.of(call.reader, call.model)
            origin = origin._replace(maker=self._first_maker)
            reason = call.reader.call_condition(call.model)
        elif origin.is_bound or self._new > 1 or origin.maker.was_switched():
            model = origin.maker.whole_model(call.model)
            maker = self._confirm(origin.maker, model, is_first_pass=start == origin.reused)
            origin = origin._replace(maker=maker or origin.maker)
            reason = _CHANGED_MODEL if maker is None else call.reader.call_condition(model)
        else:
            # An ordinary cache shares nothing, so its decode steps get only the quickest test.
            return origin
        if reason is None:
            return origin
        if start == origin.reused > 0:
            raise ValueError(
                f"{self._host.append_name}: the cache's {start} reused tokens are not this "
                f"model's, because {reason}. Use a new cache."
            )
        return origin._replace(other_model=Doubt(start, reason))

    def _confirm(self, maker: Maker, model: Any, is_first_pass: bool) -> Maker | None:
        if not is_first_pass:
            if id(model) not in self._quick_states:
                self._quick_states[id(model)] = hash(maker.reader.quick_state(model))
            if maker.looks_unchanged(model, self._quick_states[id(model)]):
                return maker
        return maker.confirmed_by(model)

    def _with_inputs(self, origin: Origin, call: ModelCall, start: int) -> Origin:
        scope = origin.scope
        assert scope is not None
        if origin.other_inputs is None and call.other_inputs is not None:
            position, reason = call.other_inputs
            origin = origin._replace(other_inputs=Doubt(max(position, start), reason))
        if start + self._new > scope.rescaling_length:
            origin = origin._replace(scope=scope.limited_to(start))
        return origin

    def _check_not_fed_again(self, origin: Origin, ids: Any, row: int, held: int) -> None:
        """Raise ValueError, or warn, if the pass starts the row's text again."""
        follows_reuse = held == origin.reused > 0
        if not follows_reuse and not MIN_REPEATED_IDS <= held < self._new:
            return
        fed = np.array(ids[row].tolist())
        if follows_reuse and origin.scope is not None:
            starts_again = restarts_prompt(origin.scope.prompt, fed, held)
        else:
            starts_again = repeats_held_ids(origin.ids.first(held), fed)
        if not starts_again:
            return
        message = (
            f"{self._host.append_name}: the model is fed the prompt from its start, but the kvx "
            f"cache holds its first {held} tokens already. Feed only the rest, from token {held}."
        )
        if follows_reuse:
            raise ValueError(message)
        # The caller fed the held tokens too, and may mean to have them twice.
        warnings.warn(message, RuntimeWarning, stacklevel=2)
