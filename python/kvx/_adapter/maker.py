"""The model that makes a cache's keys, and cheap tests of whether it is still the same."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from .reader import ModelReader

# How many values of each weight a reader samples.
SAMPLE_SIZE = 64


def start_digest(reader: ModelReader, model: Any) -> Callable[[], bytes]:
    """Returns what gives the model's present `content_digest`, so that no forward pass waits."""
    described = repr([reader.all_settings(model), reader.adapter_states(model)]).encode()
    sample = reader.sample(model)
    return functools.cache(lambda: hashlib.sha256(sample() + described).digest())


def content_digest(reader: ModelReader, model: Any) -> bytes:
    """A hash of a sample of the weights, and of all else in the model's id."""
    return start_digest(reader, model)()


@dataclass(frozen=True)
class Maker:
    """A model as it was at one moment. It does not keep the model alive.

    Attributes:
        quick_state: A hash of `ModelReader.quick_state`, which each forward pass can afford.
        switch_state: `ModelReader.switch_state`, which costs next to nothing.
        content: Gives `content_digest`, which also shows most changes in place.
        derived_id: The model's id at that moment, if it was derived. A quick state may change
            while the weights stay the same, and the id then settles the doubt.
    """

    reader: ModelReader
    reference: weakref.ref[Any]
    quick_state: int
    switch_state: Hashable
    content: Callable[[], bytes]
    derived_id: str | None = None

    @classmethod
    def of(cls, reader: ModelReader, model: Any) -> Maker:
        """The model as it is now."""
        quick_state = hash(reader.quick_state(model))
        content = start_digest(reader, model)
        switch_state = reader.switch_state(model)
        return cls(reader, weakref.ref(model), quick_state, switch_state, content)

    def was_switched(self) -> bool:
        """The quickest test: whether other adapters are active now."""
        model = self.reference()
        return model is not None and self.reader.switch_state(model) != self.switch_state

    def whole_model(self, running: Any) -> Any:
        """This maker's model if `running` is that or a part of it, and else `running`."""
        model = self.reference()
        if model is running or (model is not None and self.reader.contains(model, running)):
            return model
        return running

    def looks_unchanged(self, model: Any, quick_state: int) -> bool:
        """The quick test: whether it is the same object, and has the same quick state."""
        return model is self.reference() and quick_state == self.quick_state

    def confirmed_by(self, model: Any) -> Maker | None:
        """The thorough test: this maker brought up to date, or None if `model` makes other keys."""
        now = Maker.of(self.reader, model)
        is_same_object = model is self.reference()
        has_same_content = now.content() == self.content()
        if is_same_object and now.quick_state == self.quick_state and has_same_content:
            return self
        if self.derived_id is not None:
            is_same = self.reader.model_id(model) == self.derived_id
        else:
            # A copy of the model passes if its sample is equal. The model itself does not, as its
            # quick state has shown a write, which the sample may have missed.
            is_same = not is_same_object and has_same_content
        return replace(now, derived_id=self.derived_id) if is_same else None

    def changed_unseen(self) -> bool:
        """Whether the weights have changed in a way that no quick test can have noticed."""
        model = self.reference()
        if model is None or hash(self.reader.quick_state(model)) != self.quick_state:
            return False
        return content_digest(self.reader, model) != self.content()
