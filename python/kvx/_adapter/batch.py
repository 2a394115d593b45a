"""The sequences behind the rows of a model's batch."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from .._core import CacheFullError
from .._sequence import Sequence
from .calls import ModelCall
from .model_cache import ModelCache
from .origin import Origin, PassRecorder
from .prefixes import PrefixScope


class ModelBatch(ABC):
    """One sequence for each row of the model's batch. All layers of a host's cache share it.

    Neighbouring rows may have the same sequence for as long as they get the same tokens. A prompt
    that a host repeats for its beams is then stored, and attended to, once.

    Attributes:
        sequences: The sequence of each row.
        distinct: A `kvx.Batch` of those sequences, each once.
        distinct_rows: The first row of each sequence in `distinct`.
        shares_sequences: Whether any two rows have the same sequence.
        origins: Where each row's keys came from. An empty batch may have another number of them,
            and all its future rows then take after the first.
        is_started: Whether the sequences are ready for tokens. If not, an append calls `_start`.
        is_pooled: Whether a pool is running the model. It knows the ids, so no pass is recorded.
        has_checkpoint: Whether windows keep the tokens that a rollback needs. See `set_checkpoint`.
        edit_count: Grows with each change but an append, so that a view can tell it is stale.
        dense_fallbacks: How often a layer was copied into dense tensors.
    """

    def __init__(
        self,
        model_cache: ModelCache,
        sequences: list[Sequence],
        origins: list[Origin] | None = None,
    ) -> None:
        self.model_cache = model_cache
        self.origins = origins or [Origin()]
        self.is_started = True
        self.is_pooled = False
        self.has_checkpoint = False
        self.edit_count = 0
        self.dense_fallbacks = 0
        self._has_warned_of_sinks = False
        self._set_sequences(sequences)

    @property
    def prefix_scope(self) -> PrefixScope | None:
        """What the first row may publish, if it came from `match`."""
        return self.origins[0].scope

    # Rows

    def _set_sequences(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        rows = range(len(sequences))
        self.distinct_rows = [row for row in rows if not self.shares_with_previous(row)]
        self.distinct = self.model_cache.cache.batch(sequences[row] for row in self.distinct_rows)
        self.shares_sequences = len(self.distinct_rows) < len(sequences)

    def shares_with_previous(self, row: int) -> bool:
        """Whether a row has the same sequence as the row before it."""
        return row > 0 and self.sequences[row] is self.sequences[row - 1]

    def split_rows(self, equals_previous: Callable[[int], bool]) -> None:
        """Give a sequence of its own to each row whose new tokens differ from its neighbour's.

        Args:
            equals_previous: Says whether a row's new tokens equal those of the row before it.
        """
        sequences: list[Sequence] = []
        for row, sequence in enumerate(self.sequences):
            if not self.shares_with_previous(row):
                sequences.append(sequence)
            elif equals_previous(row):
                sequences.append(sequences[-1])
            else:
                # Rows can be equal in the first layers and differ in a later one.
                sequences.append(sequence._fork_in_mid_step())
        self._set_sequences(sequences)

    def fork_rows(self, rows: Iterable[int]) -> list[Sequence]:
        """Forks of those rows' sequences. It raises ValueError during an unfinished step."""
        return [self.sequences[row].fork() for row in rows]

    def origins_of(self, rows: Iterable[int]) -> list[Origin]:
        """The origins of those rows."""
        if len(self.origins) != len(self.sequences):
            return [self.origins[0] for _ in rows]
        return [self.origins[row] for row in rows]

    def only_sequence(self, operation: str) -> Sequence:
        """The one sequence that a snapshot or a prefix is made of, or else ValueError."""
        if len(self.distinct) != 1:
            raise ValueError(
                f"{operation}: the cache holds {len(self.distinct)} sequences, but must hold one. "
                "Run the model on a single prompt, or select one row first."
            )
        return self.distinct[0]

    # Lengths

    def lengths(self, layer: int) -> list[int]:
        """The number of tokens that each row has in one layer."""
        return [sequence.length(layer) for sequence in self.sequences]

    def columns(self, layer: int) -> int:
        """How many tokens the model takes every row to have in one layer, with its padding."""
        return max(self.lengths(layer), default=0)

    def _lengths_of_all_layers(self) -> list[list[int]]:
        return [self.lengths(layer) for layer in range(self.model_cache.cache.layers)]

    def has_unfinished_step(self) -> bool:
        """Whether some layers hold more tokens than others."""
        first, *others = self._lengths_of_all_layers()
        return any(lengths != first for lengths in others)

    def was_interrupted(self) -> bool:
        """Whether a forward pass reached the first layer but not the last. It is a quick test."""
        return self.lengths(0) != self.lengths(len(self.model_cache.layout.layers) - 1)

    # Appending

    def prepare_append(self, layer: int, rows: int, k: Any, v: Any) -> None:
        """Check that the batch can take a model's new tokens, and start it if they are the first.

        Every append of either adapter begins here.

        Args:
            layer: The layer that the tokens are for.
            rows: The size of the model's batch.
            k, v: [rows, KV heads, tokens, dim].

        Raises:
            ValueError: A filled batch has another number of rows, or the forward pass before
                this one was interrupted, or this one cannot go on from reused tokens.
        """
        if not self.is_started or rows != len(self.sequences):
            if not self._can_change_row_count():
                raise self._row_count_error(rows)
            self._start(layer, k, v)
        if layer == 0:
            if self.was_interrupted():
                raise self._interrupted_error()
            if self.model_cache.options.get("sink_tokens"):
                self._follow_positions(rows, new=k.shape[2])
            if not self.is_pooled:
                self._record_pass(rows, new=k.shape[2])

    def _follow_positions(self, rows: int, new: int) -> None:
        """Warn if the new tokens are further from the sinks than the model was trained for."""
        self._warn_of_far_sinks(max(self.lengths(0), default=0) + new - 1)

    def _warn_of_far_sinks(self, distance: int) -> None:
        horizon = self.model_cache.sink_horizon
        if horizon is None or distance < horizon or self._has_warned_of_sinks:
            return
        self._has_warned_of_sinks = True
        message = (
            f"The sink tokens are now further away than the {horizon:,} positions that the model "
            "was trained for, which ruins its answers. Give shift=True with window and sink_tokens."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def shown_past(self, layer: int) -> int:
        """The columns for earlier tokens that the model gets from one layer."""
        return self.model_cache.layout.layers[layer].visible_past(self.columns(layer))

    def _record_pass(self, rows: int, new: int) -> None:
        starts = self.lengths(0)
        call = self._read_call(rows, max(starts, default=0), new)
        recorder = PassRecorder(self.model_cache.host, call, new)
        origins = self.origins_of(range(rows))
        recorded = [recorder.record(origins[row], row, starts[row]) for row in range(rows)]
        if self.model_cache.longest_window:
            recorded = [self._with_prompt_end(recorded[x], x, starts[x]) for x in range(rows)]
        self.origins = recorded or self.origins

    def _with_prompt_end(self, origin: Origin, row: int, held: int) -> Origin:
        """The origin, with a fork of the row if this pass starts at the end of its prompt.

        The fork keeps the prompt's windows for `publish`. The answer would free them otherwise.
        """
        if origin.scope is None or origin.prompt_end is not None or held == origin.reused:
            return origin
        # mlx-lm feeds a prompt's last token on its own.
        if len(origin.scope.prompt) - held not in (0, 1):
            return origin
        return origin._replace(prompt_end=self.fork_rows([row])[0])

    def with_room(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Call `step`. If the cache is full, give up the windows kept for `publish`, and retry."""
        try:
            return step(*arguments)
        except CacheFullError:
            if not self.release_prompt_ends():
                raise
            return step(*arguments)

    def release_prompt_ends(self) -> bool:
        """Give up the windows that were kept for `publish`, and say whether there were any."""
        origins = self.origins
        self.origins = [origin._replace(prompt_end=None) for origin in origins]
        return any(origin.prompt_end is not None for origin in origins)

    @abstractmethod
    def _read_call(self, rows: int, start: int, new: int) -> ModelCall | None:
        """The forward pass that is storing `new` tokens at `start`, if the stack shows one."""

    def _can_change_row_count(self) -> bool:
        return not any(any(lengths) for lengths in self._lengths_of_all_layers())

    @abstractmethod
    def _start(self, layer: int, k: Any, v: Any) -> None:
        """Call `replace_sequences` with an empty sequence for each row of `k`."""

    def _row_count_error(self, rows: int) -> ValueError:
        host = self.model_cache.host
        return ValueError(
            f"{host.append_name}: the cache holds {len(self.sequences)} sequences but the model "
            f"passed {rows}. {host.row_count_advice}"
        )

    def _interrupted_error(self) -> ValueError:
        host = self.model_cache.host
        lengths = self._lengths_of_all_layers()
        first, last = next(
            pair for pair in zip(lengths[0], lengths[-1], strict=True) if pair[0] != pair[1]
        )
        return ValueError(
            f"{host.append_name}: an interrupted forward pass left {first} tokens in the first "
            f"layer and {last} in the last. {host.interrupted_advice}"
        )

    # Edits

    def replace_sequences(self, sequences: list[Sequence]) -> None:
        """Drop all rows, and go on with these."""
        self._set_sequences(sequences)
        self.edit_count += 1
        self.renew_checkpoint()

    def select_rows(self, rows: list[int]) -> None:
        """Make row i hold what row `rows[i]` held. Rows may be left out or repeated."""
        origins = self.origins_of(rows)
        if len(rows) == len(self.sequences) and not self.shares_sequences:
            self.distinct.reorder(rows)
        else:
            self._set_sequences(self.fork_rows(rows))
        self.origins = origins or self.origins
        self.edit_count += 1

    def drop_last_tokens(self, count: int) -> None:
        """Drop an unfinished step, and then up to `count` tokens from the end of every row."""
        for sequence in self.distinct:
            sequence.truncate(max(len(sequence) - count, 0))
        self.edit_count += 1

    def set_checkpoint(self, enabled: bool) -> None:
        """While enabled, windows keep every token that a rollback to the present length needs."""
        self.has_checkpoint = enabled
        for sequence in self.distinct:
            sequence._native.set_checkpoint(enabled)

    def renew_checkpoint(self) -> None:
        """Move the checkpoint, if there is one, to the present length."""
        self.set_checkpoint(self.has_checkpoint)

    # Dense copies

    def note_dense_fallback(self, reason: str) -> None:
        """Count and warn of a dense copy, or raise ValueError if it would give a wrong result.

        Args:
            reason: Why attention is not fused, as a clause that can follow "because".
        """
        self.model_cache.check_dense_is_equivalent(reason)
        self.dense_fallbacks += 1
        host = self.model_cache.host
        if host.warns_once and self.dense_fallbacks > 1:
            return
        message = (
            f"kvx copies the cache into dense {host.tensors_name}, because {reason}. The results "
            f"are right, but slow. {host.dense_warning_advice}"
        )
        warnings.warn(message.rstrip(), RuntimeWarning, stacklevel=3)
