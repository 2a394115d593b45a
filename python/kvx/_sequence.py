"""kvx.Sequence and kvx.Batch: what a decoding loop calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._arguments import Path, Salt, path_bytes, salt_bytes, token_ids
from ._core import Array
from ._frameworks import attention_results, converter, float_type, from_dlpack
from ._queue import Queue, native_queue
from ._sparse import Sparse, native_override
from ._stores.exchange import Exchange

Tensor = Any  # any DLPack producer


class Codes(NamedTuple):
    """Tokens as they are stored: shaped like the planes of `Buffers`, with tokens for slots."""

    keys: Array
    values: Array
    key_scales: Array | None
    value_scales: Array | None


class Shared(NamedTuple):
    """What a cache's sequences need of it, beside what C++ holds."""

    exchange: Exchange | None
    sparse: Sparse | None

    def block_options(self, sparse: Any, blocks: Any, importance: Any) -> tuple[Any, ...]:
        return None if sparse is None else native_override(self.sparse, sparse), blocks, importance


def _append(
    target: _core.Sequence | _core.Batch, layer: int, k: Tensor, v: Tensor, counts: Any, queue: Any
) -> None:
    target.append(layer, k, v, counts, queue if queue is None else native_queue("append", queue))


def _attend(
    target: _core.Sequence | _core.Batch,
    layer: int,
    q: Tensor,
    options: tuple[Any, ...],
    counts: Any,
    queue: Any,
) -> Any:
    native = queue if queue is None else native_queue("attend", queue)
    results = target.attend(layer, q, options, counts, native)
    return attention_results(converter(q, pending=queue is not None), options[9], *results)


class Sequence:
    """The tokens of one request. Tensors are [tokens, heads, dim].

    It frees itself when it is dropped, and at the end of a `with` block.
    """

    __slots__ = ("__weakref__", "_native", "_shared")
    _native: _core.Sequence
    _shared: Shared

    def __init__(self) -> None:
        raise TypeError("A Sequence comes from cache.sequence(), or from fork().")

    @classmethod
    def _wrap(cls, native: _core.Sequence, shared: Shared) -> Sequence:
        sequence = object.__new__(cls)
        sequence._native = native
        sequence._shared = shared
        return sequence

    def append(self, layer: int, k: Tensor, v: Tensor, *, queue: Queue | None = None) -> None:
        """Store tokens in one layer. A step appends the same tokens to every layer."""
        _append(self._native, layer, k, v, None, queue)

    def attend(
        self,
        layer: int,
        q: Tensor,
        *,
        k: Tensor = None,
        v: Tensor = None,
        causal: bool = True,
        scale: float | None = None,
        mask: Tensor = None,
        positions: Tensor = None,
        softcap: float | None = None,
        sink_logits: Tensor = None,
        return_lse: bool = False,
        out: Tensor = None,
        sparse: Sparse | bool | None = None,
        blocks: Any = None,
        importance: bool = False,
        queue: Queue | None = None,
    ) -> Any:
        """Attend to the layer's tokens. The result has the framework and the dtype of `q`.

        Args:
            q: [queries, query heads, dim]. The queries are the layer's last tokens.
            k, v: Tokens to append first.
            scale: Multiplies the scores; 1 / sqrt(dim) by default.
            mask: Bool (True = visible) or additive; [queries, tokens] or [heads, queries, tokens].
                A narrower one covers the last tokens, and earlier ones are visible.
            positions: The newest tokens' positions, if they are a draft tree. Windows use them.
            softcap: Scores become softcap * tanh(score / softcap), before the mask.
            sink_logits: [query heads]. Each joins its head's softmax as a score with no value.
            return_lse: Also return the float32 natural log-sum-exp, [queries, query heads].
            out: Where to write the result, in any float dtype.
            sparse: Changes to the cache's `Sparse` for this call, or False for dense attention.
            blocks: All that one query sees: [blocks], or such a list for each KV or query head.
            importance: Also add each token's weights to its importance.
        """
        options: tuple[Any, ...]
        options = k, v, causal, scale, mask, positions, softcap, sink_logits, return_lse, out
        if sparse is not None or blocks is not None or importance is not False:
            options += self._shared.block_options(sparse, blocks, importance)
        return _attend(self._native, layer, q, options, None, queue)

    def read(
        self,
        layer: int,
        start: int = 0,
        stop: int | None = None,
        *,
        dtype: Any = None,
        like: Tensor = None,
        exact: bool = False,
    ) -> tuple[Any, Any]:
        """Copies of the stored keys and values, as float32 `kvx.Array`s.

        `like` gives them the framework and the dtype of another tensor; `dtype` overrides that.
        With `exact`, tokens that have an unquantized copy show it.
        """
        if like is not None:
            like_dtype = _core.take_array("read", "like", like).dtype
            dtype = like_dtype if dtype is None else dtype
        code, bits = float_type("read", "float32" if dtype is None else dtype)
        keys, values = self._native.read(layer, start, stop, code, bits, exact)
        convert = converter(like)
        return convert(keys), convert(values)

    def write(self, layer: int, start: int, k: Tensor, v: Tensor) -> None:
        """Replace the tokens from `start` on. Forks and views keep the old ones."""
        self._native.write(layer, start, k, v)

    def read_codes(self, layer: int, start: int = 0, stop: int | None = None) -> Codes:
        """Copies of the stored codes and scales."""
        return Codes(*self._native.read_codes(layer, start, stop))

    def write_codes(
        self,
        layer: int,
        start: int,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor = None,
        value_scales: Tensor = None,
    ) -> None:
        """`write` for what `read_codes` returns. Nothing is quantized again."""
        self._native.write_codes(layer, start, keys, values, key_scales, value_scales)

    def read_importance(self, layer: int, start: int = 0, stop: int | None = None) -> Array:
        """A copy, float32 [tokens, KV heads]. This and the next seven need a sparse cache."""
        return self._native.read_importance(layer, start, stop)

    def write_importance(self, layer: int, start: int, importance: Tensor) -> None:
        self._native.write_importance(layer, start, importance)

    def add_importance(self, layer: int, start: int, importance: Tensor) -> None:
        self._native.add_importance(layer, start, importance)

    def clear_importance(self, layer: int | None = None) -> None:
        """In one layer, or in all."""
        self._native.clear_importance(layer)

    def read_anchors(self, layer: int, start: int = 0, stop: int | None = None) -> Array:
        """A copy, float32 [full blocks, anchors, KV heads, dim]. Quest's maximum comes first."""
        return self._native.read_anchors(layer, start, stop)

    def write_anchors(self, layer: int, start: int, anchors: Tensor) -> None:
        """Replace those of the blocks from `start` on, until their keys change."""
        self._native.write_anchors(layer, start, anchors)

    def rebuild_anchors(self, layer: int | None = None) -> None:
        """Make them from the keys again, in one layer or in all."""
        self._native.rebuild_anchors(layer)

    def chosen_blocks(self, layer: int) -> Array | None:
        """[choices, blocks]: what the layer's latest sparse step saw. None if it saw everything."""
        return self._native.chosen_blocks(layer)

    def retained_mass(self, layer: int, q: Tensor, *, blocks: Any = None, **options: Any) -> Any:
        """The share of one query's softmax in `blocks`, by default the chosen ones.

        It is a numpy array with one number for each query head. The options are `attend`'s.
        """
        if refused := {"k", "v", "out", "importance", "return_lse", "sparse", "queue"} & set(
            options
        ):
            raise TypeError(f"retained_mass: it takes no {min(refused)}, as it only measures.")
        blocks = self.chosen_blocks(layer) if blocks is None else blocks
        part = {"sparse": False} if blocks is None else {"blocks": blocks}
        kept, whole = (
            np.asarray(from_dlpack(self.attend(layer, q, return_lse=True, **own, **options)[1]))
            for own in (part, {"sparse": False})
        )
        with np.errstate(invalid="ignore"):
            return np.where(whole == -np.inf, 1, np.minimum(np.exp(kept - whole), 1))[-1]

    def view(self, layer: int) -> tuple[Array, Array]:
        """The stored keys and values themselves. They are read-only, and never change."""
        return self._native.view(layer)

    def block_table(self, layer: int) -> Array:
        """The tokens' blocks, or -1 for freed ones: current until `cache.generation` changes."""
        return self._native.block_table(layer)

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens in every layer. This also undoes an unfinished step."""
        self._native.truncate(n)

    def accept(self, drafted: int, indices: Any) -> None:
        """Of the last `drafted` tokens, keep only those at `indices`, which must increase."""
        self._native.accept(drafted, indices)

    def keep(self, indices: Any) -> None:
        """Evict all tokens but those at `indices`, which must increase. `position` stays."""
        self._native.keep(indices)

    @property
    def position(self) -> int:
        """The next token's RoPE position: the length, plus the tokens that `keep` has evicted."""
        return self._native.position()

    def fork(self) -> Sequence:
        """A second sequence with the same tokens. The two share blocks until one writes."""
        return Sequence._wrap(self._native.fork(), self._shared)

    def _fork_in_mid_step(self) -> Sequence:
        return Sequence._wrap(self._native.fork_in_mid_step(), self._shared)

    def save(self, path: Path, tokens: Any = None) -> None:
        """Write a snapshot, atomically and durably. `tokens` has an id for every token."""
        self._save(path, tokens, None)

    def _save(self, path: Path, tokens: Any, model_id: str | None) -> None:
        ids = None if tokens is None else token_ids("save", tokens)
        _core.save(self._native, path_bytes("save", "path", path), ids, model_id)

    def publish(self, tokens: Any, *, salt: Salt = None) -> None:
        """Offer the first tokens, whose ids these are, to `Cache.match` and to the prefix store.

        `salt` stands for all else that the keys depend on, such as an image, or for a tenant.
        """
        ids, own_salt = token_ids("publish", tokens), salt_bytes("publish", salt)
        _core.publish(self._native, ids, own_salt)
        if self._shared.exchange is not None:
            self._shared.exchange.publish(self._native, ids, own_salt)

    def free(self) -> None:
        """Give the blocks back. Any later use but `free` raises."""
        self._native.free()

    def length(self, layer: int) -> int:
        """The tokens in one layer, which in mid-step may be more than `len`."""
        return self._native.length(layer)

    def __len__(self) -> int:
        return len(self._native)

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __copy__(self) -> Sequence:
        return self.fork()

    def __deepcopy__(self, _: object) -> Sequence:
        return self.fork()

    def __repr__(self) -> str:
        try:
            return f"<kvx.Sequence: {len(self)} tokens>"
        except ValueError:
            return "<kvx.Sequence: freed>"


class Batch:
    """Sequences that step together, in one launch.

    Tensors are [batch, tokens, heads, dim]. With `counts`, they are packed as [tokens, heads, dim]:
    the first counts[0] tokens belong to the first sequence, and so on.
    """

    __slots__ = ("_native", "_sequences", "_shared")
    _native: _core.Batch
    _sequences: tuple[Sequence, ...]
    _shared: Shared

    def __init__(self) -> None:
        raise TypeError("A Batch comes from cache.batch(sequences).")

    @classmethod
    def _wrap(cls, native: _core.Batch, sequences: tuple[Sequence, ...], shared: Shared) -> Batch:
        batch = object.__new__(cls)
        batch._native = native
        batch._sequences = sequences
        batch._shared = shared
        return batch

    def append(
        self, layer: int, k: Tensor, v: Tensor, *, counts: Any = None, queue: Queue | None = None
    ) -> None:
        """Store tokens in one layer of every sequence, or of none."""
        _append(self._native, layer, k, v, counts, queue)

    def attend(
        self,
        layer: int,
        q: Tensor,
        *,
        k: Tensor = None,
        v: Tensor = None,
        counts: Any = None,
        causal: bool = True,
        scale: float | None = None,
        mask: Tensor = None,
        positions: Tensor = None,
        softcap: float | None = None,
        sink_logits: Tensor = None,
        return_lse: bool = False,
        out: Tensor = None,
        sparse: Sparse | bool | None = None,
        importance: bool = False,
        queue: Queue | None = None,
    ) -> Any:
        """`Sequence.attend` for every sequence.

        `mask` is [batch, heads, queries, tokens], and any axis but the last may be 1. Its last
        column is each sequence's last token, and its last row each sequence's last query.
        `positions` is [batch, newest tokens], or packed as the queries are.
        """
        options: tuple[Any, ...]
        options = k, v, causal, scale, mask, positions, softcap, sink_logits, return_lse, out
        if sparse is not None or importance is not False:
            options += self._shared.block_options(sparse, None, importance)
        return _attend(self._native, layer, q, options, counts, queue)

    def reorder(self, indices: Any) -> None:
        """Make sequence i hold what sequence indices[i] held, as for beams. No data moves."""
        self._native.reorder(indices)

    def accept(self, drafted: Any, indices: Any) -> None:
        """`Sequence.accept` on all, or none. `drafted` is one count, or one for each sequence."""
        if not getattr(drafted, "shape", hasattr(drafted, "__len__")):
            drafted = [drafted] * len(self)
        self._native.accept(drafted, indices)

    def keep(self, indices: Any) -> None:
        """`Sequence.keep` on all, or none, with one list of indices for each sequence."""
        self._native.keep(indices)

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: int) -> Sequence:
        return self._sequences[index]

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def __repr__(self) -> str:
        return f"<kvx.Batch: {len(self)} sequences>"
