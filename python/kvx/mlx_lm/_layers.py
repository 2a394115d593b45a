"""The cache objects that mlx-lm sees."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask

from .._adapter.view import left_padding
from .._cache import Stats
from ._batch import MlxBatch
from ._callers import find_call
from ._trimming import is_trimmable
from ._view import MlxView

_BATCH_RULE = (
    "A batch needs every prompt's cache from kvx.mlx_lm.make_prompt_cache, with the same model and "
    "options. Pass one for each prompt."
)


class _NoArraysError(ValueError, AttributeError):
    """A refusal of an attribute. `hasattr` takes it for a no, as some models ask that first."""


class _Unsaveable:
    """Part of a layer's `state`. mx.eval skips it, and save_prompt_cache refuses it by its repr."""

    def __repr__(self) -> str:
        return "kvx holds these tokens in its own format: use kvx.mlx_lm.save."


class Layer:
    """One attention layer, of one prompt or of a batch. It has the methods of mlx-lm's caches.

    `copy.deepcopy` gives a layer that shares its blocks until one of the two writes. An edit, such
    as `trim` or `filter`, must be made to all layers of a prompt cache, as mlx-lm does.

    Args:
        batch: The sequences, which all layers of the prompt cache share.
        index: The layer's index among those that kvx holds.
    """

    def __init__(self, batch: MlxBatch, index: int) -> None:
        self._index = index
        self._switch_to(batch)

    def _switch_to(self, batch: MlxBatch) -> None:
        self._batch = batch
        self._latest_view: MlxView | None = None
        # Between `prepare` and `finalize`: the tokens of each row's prompt that are still to come.
        self._prompt_tokens_left: list[int] | None = None

    def _with_batch(self, batch: MlxBatch) -> Layer:
        """The same layer of another batch."""
        return Layer(batch, self._index)

    def _refuse_stock_batch(self) -> NoReturn:
        raise _NoArraysError(f"A kvx layer has no arrays for mlx-lm to copy. {_BATCH_RULE}")

    # mlx-lm's own caches read one of these first from each cache that joins their batch.
    keys = max_size = rotated = _idx = property(_refuse_stock_batch)

    @property
    def state(self) -> tuple[Any, ...]:
        """What `mx.eval` must be given to run the steps so far."""
        link = self._batch.pending.link
        return (_Unsaveable(),) if link is None else (_Unsaveable(), link)

    # Sizes

    @property
    def offset(self) -> Any:
        """The next token's position: an int, or an array of [rows] in one of mlx-lm's batches."""
        lengths = self._batch.lengths(self._index)
        if self._batch.is_ragged:
            return mx.array(lengths)
        return lengths[0]

    def size(self) -> int:
        """Return the number of tokens in the longest row, with those that a window has freed."""
        size = self._longest_row()
        # If mlx-lm's own cache leads a batch, it drops the empty caches after asking only this.
        if size == 0 and find_call("merge"):
            message = f"mlx-lm uses its own cache in place of kvx's for this batch. {_BATCH_RULE}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return size

    def _longest_row(self) -> int:
        return max(self._batch.lengths(self._index), default=0)

    def empty(self) -> bool:
        """Return whether no row has a token."""
        return self._longest_row() == 0

    @property
    def nbytes(self) -> int:
        """The size of this layer's blocks. A shared block counts for each row that has it."""
        return self._batch.layer_bytes(self._index)

    def stats(self) -> Stats:
        """Report the memory in use.

        Returns:
            The figures for all layers, and for all prompt caches that share memory with this one.
        """
        model_cache = self._batch.model_cache
        model_cache.graph.finish_all()
        return model_cache.cache.stats()

    # A forward pass

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        """Take new tokens. They are stored when attention comes, or when anything needs them.

        Args:
            keys: [rows, KV heads, new tokens, head dim].
            values: [rows, KV heads, new tokens, value dim].

        Returns:
            The keys and the values that the new tokens may attend to,
            [rows, KV heads, earlier + new tokens, dim]. For a fused model they are placeholders,
            which only `mx.fast.scaled_dot_product_attention` takes, until the layer changes again.

        Raises:
            ValueError: The cache holds another number of rows, an earlier forward pass was
                interrupted or failed, or a model that is not fused was given `window` or `sparse`.
            kvx.CacheFullError: Tokens do not fit within `memory_limit`.
        """
        rows, _, new, _ = keys.shape
        self._batch.prepare_append(self._index, rows, keys, values)
        tokens_left = self._prompt_tokens_left
        if tokens_left is None:
            counts = [new] * rows
        else:
            counts = [min(left, new) for left in tokens_left]
            self._prompt_tokens_left = [max(left - new, 0) for left in tokens_left]
        self._latest_view = MlxView(self._batch, self._index, keys, values, counts)
        return self._latest_view.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        """Repeat the last result of `update_and_fetch`, for later layers that share this one's.

        Returns:
            The keys and the values, [rows, KV heads, earlier + new tokens, dim].

        Raises:
            RuntimeError: `update_and_fetch` has not been called since the last edit.
        """
        if self._latest_view is None:
            raise RuntimeError("keys_and_values: call update_and_fetch first.")
        return self._latest_view.keys_and_values()

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        """Make the attention mask for the next tokens.

        Args:
            N: The number of new tokens.
            return_array: Whether the model needs an array.
            window_size: A sliding window. By default it is this layer's own.

        Returns:
            "causal", or None for one token, where kvx needs no array. Otherwise a boolean array of
            [N, earlier + N], or of [rows, 1, N, earlier + N] in one of mlx-lm's batches.
        """
        batch = self._batch
        lengths = batch.lengths(self._index)
        layout = batch.model_cache.layout
        spec = layout.layers[self._index]
        window = window_size or spec.window
        if layout.is_fused and not return_array and window == spec.window:
            # kvx applies the layer's window itself, and has no padding to hide.
            return "causal" if N > 1 else None
        past = spec.visible_past(max(lengths, default=0))
        padding = None
        if batch.is_ragged:
            padding = mx.array([left_padding(past, length) for length in lengths])
        return create_causal_mask(N, past, window, left_padding=padding)

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        """Announce a batch of prompts that are padded on the right, so that no padding is stored.

        Args:
            left_padding: None, or 0 for each row.
            lengths: The length of each row's prompt, [rows].
            right_padding: Ignored, as it follows from `lengths`.

        Raises:
            ValueError: A row is padded on the left, `lengths` is missing, or the model is one
                whose answers padding changes.
        """
        is_left_padded = left_padding is not None and any(left_padding)
        if is_left_padded or lengths is None:
            raise ValueError("prepare: kvx takes prompts padded on the right, with their lengths.")
        counts = [int(length) for length in lengths]
        layout = self._batch.model_cache.layout
        # Padding cannot reach a model whose only state is what fused attention reads.
        if len(set(counts)) > 1 and (layout.other_states or not layout.is_fused):
            layout.padding.check()
        self._prompt_tokens_left = counts

    def finalize(self) -> None:
        """End the prompts that `prepare` announced. No later token is padding."""
        self._prompt_tokens_left = None

    # Edits

    def is_trimmable(self) -> bool:
        """Return whether `trim` takes any count, which it does until a window frees tokens.

        It always takes `max_rollback` tokens, so speculative decoding and `trim_prompt_cache` are
        always told yes.
        """
        return is_trimmable(self._batch)

    def trim(self, n: int) -> int:
        """Remove the last tokens of every row, and those of an interrupted or failed forward pass.

        Args:
            n: How many tokens to remove. A shorter row becomes empty.

        Returns:
            The number of tokens that the longest row lost.

        Raises:
            ValueError: `n` is negative, or a window has freed tokens that the shorter rows would
                need.
        """
        if n < 0:
            raise ValueError(f"trim: the count is {n} but must be 0 or more.")
        count = min(n, self._batch.fed_tokens())
        self._switch_to(self._batch.trimmed(self._index, count))
        return count

    def __deepcopy__(self, memo: object = None) -> Layer:
        return self._with_batch(self._batch.copied(self._index))

    __copy__ = __deepcopy__

    def _check_can_join(self) -> None:
        """Raise ValueError if the layer's tokens would give other results in a batch."""

    def _join(self, layers: list[Any]) -> MlxBatch:
        model_cache = self._batch.model_cache
        for layer in layers:
            if type(layer) is not type(self) or layer._batch.model_cache is not model_cache:
                raise ValueError(_BATCH_RULE)
            layer._check_can_join()
        return self._batch.joined(self._index, tuple(layer._batch for layer in layers))

    @classmethod
    def merge(cls, caches: list[Layer]) -> Layer:
        """Make a batch of several prompts. No keys or values are copied.

        Args:
            caches: The same layer of each prompt's cache. They stay as they are.

        Returns:
            A layer with the rows of all.

        Raises:
            ValueError: A cache is not kvx's, or was made for another model or other options.
        """
        first = caches[0]
        return first._with_batch(first._join(caches))

    def extend(self, other: Layer) -> None:
        """Add another batch's rows after these. No keys or values are copied.

        Args:
            other: The same layer of the other batch. It stays as it is.

        Raises:
            ValueError: `other` is not kvx's, or was made for another model or other options.
        """
        self._switch_to(self._join([self, other]))

    def filter(self, batch_indices: Any) -> None:
        """Keep only some rows.

        Args:
            batch_indices: [new rows], where row i gets what row `batch_indices[i]` held.

        Raises:
            IndexError: An index is out of range.
            ValueError: The last forward pass was interrupted.
        """
        rows = tuple(np.asarray(batch_indices).tolist())
        self._switch_to(self._batch.selected(self._index, rows, is_ragged=True))

    def extract(self, idx: int) -> Layer:
        """Take one prompt out of a batch, which stays as it is.

        Args:
            idx: The row.

        Returns:
            A layer with that row alone.

        Raises:
            IndexError: `idx` is out of range.
            ValueError: The last forward pass was interrupted.
        """
        return self._with_batch(self._batch.selected(self._index, (idx,), is_ragged=False))

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> NoReturn:
        """Refuse mlx-lm's quantization, which it asks for when it is given `kv_bits`.

        Args:
            group_size, bits: mlx-lm's settings.

        Raises:
            ValueError: Always. kvx's `format` option does this job.
        """
        raise ValueError(
            f"kv_bits is {bits}, but kvx quantizes by itself. Leave it out, and pass a format such "
            "as 'int8' to make_prompt_cache."
        )

    def __repr__(self) -> str:
        return f"<kvx.mlx_lm layer: {self._batch.lengths(self._index)} tokens>"
