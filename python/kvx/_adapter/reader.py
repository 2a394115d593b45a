"""What shared code asks of a host's models, and the id that follows from the answers."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .former_id import derive_former_id
from .rope import Settings
from .settings import further_settings

# It stands between an id's two parts. `former_model_id` in persist/identity.h looks for it.
_SECOND_PART_MARK = ".kvx2-"
_SECOND_PART_DIGITS = 16

DROPOUT_CONDITION = "the model is in training mode, in which dropout makes its keys random"


class ModelReader(ABC):
    """Reads from a model all that its keys and values depend on. Each host has a subclass."""

    # For the id

    @abstractmethod
    def config(self, model: Any) -> Any:
        """The model's whole config, or None if it has none."""

    @abstractmethod
    def settings(self, model: Any) -> Settings:
        """The settings of the model's text decoder."""

    @abstractmethod
    def weights(self, model: Any, settings: Settings) -> Iterable[tuple[str, Any]]:
        """Each weight's name and tensor, in the shape that mlx-lm gives it."""

    @abstractmethod
    def lora_states(self, model: Any) -> list[Any]:
        """For each layer with an adapter such as LoRA, what its weights do not show."""

    @abstractmethod
    def module_settings(self, model: Any) -> list[Any]:
        """What else changes the keys, and is in no config, weight or LoRA state."""

    def all_settings(self, model: Any) -> str:
        """The settings that the first part of the id leaves out, as JSON."""
        config = self.config(model)
        further = {} if config is None else further_settings(config, self.settings(model))
        return json.dumps([further, self.module_settings(model)], sort_keys=True, default=str)

    def model_id(self, model: Any) -> str:
        """Hash the model. It reads every weight, as no cheaper test sees all changes in place.

        The id starts with the one that kvx 0.1.0 gave. So whoever is given the id can still find
        what that release stored, without the model.
        """
        settings = self.settings(model)
        former = derive_former_id(settings, self.weights(model, settings), self.lora_states(model))
        digest = hashlib.sha256(self.all_settings(model).encode()).hexdigest()
        return former + _SECOND_PART_MARK + digest[:_SECOND_PART_DIGITS]

    # For noticing changes

    @abstractmethod
    def quick_state(self, model: Any) -> Hashable:
        """Which objects the weights are, their versions and the adapters' states."""

    def adapter_states(self, model: Any) -> list[Any]:
        """Like `lora_states`, but it may leave out the adapters that are not active."""
        return self.lora_states(model)

    def switch_state(self, model: Any) -> Hashable:
        """Which adapters are active, for a host that can switch them between two tokens."""
        return None

    @abstractmethod
    def sample(self, model: Any) -> Callable[[], bytes]:
        """Takes a few values of each weight now, and returns what waits for them."""

    @abstractmethod
    def contains(self, model: Any, part: Any) -> bool:
        """Whether `part` is the model or one of its modules."""

    def call_condition(self, model: Any) -> str | None:
        """What alters only the running call's keys, as a clause that can follow "because"."""
        return None

    def why_not_shareable(self, model: Any) -> str | None:
        """Why a prompt's first keys do not follow from its first ids, as such a clause."""
        return None
