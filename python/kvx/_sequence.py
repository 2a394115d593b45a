"""kvx.Sequence: the tokens of one request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

import numpy as np
import numpy.typing as npt

from . import _core
from ._arguments import Path, Salt, metadata_text, path_bytes, salt_bytes, token_ids
from ._core import Array
from ._frameworks import attention_results, converter, float_type, from_dlpack
from ._queue import Queue, native_queue
from ._sparse import Sparse, native_override
from ._stores.exchange import Exchange
from ._tracing import graph_input, is_tracing, leave_graph, torch_handle
from ._typing import Indices, OutT, Tensor, TensorT

if TYPE_CHECKING:
    from typing_extensions import Unpack

# `retained_mass` refuses these options of `attend`: they change the cache or the kind of result.
_NOT_FOR_MEASURING = {"k", "v", "out", "importance", "return_lse", "sparse", "queue"}


# `attend` has one overload for each kind of result. They take the options that do not change the
# result's type as `**options`, which these classes list for a type checker.
class ScoreOptions(TypedDict, total=False):
    """The options of every kind of attention."""

    causal: bool
    scale: float | None
    mask: Tensor
    positions: Indices
    softcap: float | None
    sink_logits: Tensor
    alibi: float | None


class StepOptions(ScoreOptions, total=False):
    """The options of attention on a cache."""

    k: Tensor
    v: Tensor
    sparse: Sparse | bool | None
    importance: bool
    queue: Queue | None


class SequenceOptions(StepOptions, total=False):
    blocks: Indices


class Shared(NamedTuple):
    """What a cache's sequences need of it, beside what C++ holds."""

    exchange: Exchange | None
    sparse: Sparse | None
    value_dims: tuple[int, ...]
    """Each layer's, or just one if they are all the same."""


class Codes(NamedTuple):
    """Tokens as they are stored: shaped like the planes of `Buffers`, with tokens for slots.

    Attributes:
        keys: [tokens, kv_heads, head_dim]. For a packed format, the last axis is the row's bytes.
        values: The same for the values.
        key_scales: float32 [tokens, kv_heads] where each token has its own scale, and else None.
        value_scales: The same for the values.
    """

    keys: Array
    values: Array
    key_scales: Array | None
    value_scales: Array | None


class Sequence:
    """The tokens of one request. It comes from `Cache.sequence`, `load`, `match` or `fork`.

    Tensors are [tokens, heads, dim] in float32, float16 or bfloat16, from any framework. A *step*
    appends the same tokens to every layer; until it has, the sequence is in *mid-step*.

    A sequence frees itself when it is dropped, and at the end of a `with` block. A call that raises
    leaves the tokens as they were. Beside the errors that each call lists, it raises TypeError for
    an argument of the wrong type or dtype, ValueError if the sequence was freed, and DeviceError
    for a tensor on a device that the cache cannot read.

    Example:
        >>> cache = kvx.Cache(layers=2, kv_heads=2, head_dim=64)
        >>> k = v = np.ones((5, 2, 64), np.float32)
        >>> with cache.sequence() as seq:
        ...     for layer in range(2):
        ...         seq.append(layer, k, v)
        ...     len(seq)
        5
    """

    __slots__ = ("__weakref__", "_shared", "_target")
    _target: _core.Sequence
    _shared: Shared
    _handle = graph_input(torch_handle)

    def __init__(self) -> None:
        raise TypeError("A Sequence comes from cache.sequence(), or from fork().")

    @classmethod
    def _wrap(cls, native: _core.Sequence, shared: Shared) -> Sequence:
        sequence = object.__new__(cls)
        sequence._target = native
        sequence._shared = shared
        return sequence

    @property
    def _native(self) -> _core.Sequence:
        """What the calls that are no operators of torch's work on."""
        leave_graph()
        return self._target

    # Steps.

    def append(self, layer: int, k: Tensor, v: Tensor, *, queue: Queue | None = None) -> None:
        """Store new tokens in one layer.

        Args:
            layer: The layer's index.
            k: The keys, [tokens, kv_heads, head_dim], with RoPE applied.
            v: The values, [tokens, kv_heads, value_dim].
            queue: Return at once, and store the tokens on this queue's thread.

        Raises:
            ValueError: A shape does not fit the layer.
            IndexError: There is no such layer.
            CacheFullError: There is no room. The first layer of a step gets the room for all.
        """
        if is_tracing():
            from .torch import _steps

            _steps.append(self, layer, k, v, queue=queue)
            return
        self._target.append(layer, k, v, None if queue is None else native_queue("append", queue))

    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[False] = False,
        out: None = None,
        **options: Unpack[SequenceOptions],
    ) -> TensorT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[True],
        out: None = None,
        **options: Unpack[SequenceOptions],
    ) -> tuple[TensorT, TensorT]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[False] = False,
        out: OutT,
        **options: Unpack[SequenceOptions],
    ) -> OutT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: Literal[True],
        out: OutT,
        **options: Unpack[SequenceOptions],
    ) -> tuple[OutT, TensorT]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: TensorT,
        *,
        return_lse: bool = False,
        out: Any = None,
        **options: Unpack[SequenceOptions],
    ) -> Any: ...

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
        positions: Indices = None,
        softcap: float | None = None,
        alibi: float | None = None,
        sink_logits: Tensor = None,
        return_lse: bool = False,
        out: Tensor = None,
        sparse: Sparse | bool | None = None,
        blocks: Indices = None,
        importance: bool = False,
        queue: Queue | None = None,
    ) -> Any:
        """Compute the attention of queries over the layer's tokens.

        The queries are the layer's last tokens. A query sees a token if causality, the layer's
        window and the mask all allow it. A query that sees nothing gives 0, and an LSE of -inf.

        Args:
            layer: The layer's index.
            q: [queries, query_heads, head_dim], where `query_heads` is a multiple of `kv_heads`.
            k, v: Tokens to store first, as `append` takes them.
            causal: Whether a query sees only itself and the tokens before it.
            scale: Multiplies the scores; 1 / sqrt(head_dim) by default.
            mask: [queries, tokens] or [query_heads, queries, tokens], either bool (True = visible)
                or floats to add to the scores. Any axis but the last may be 1. A narrower mask
                covers the last tokens, and the earlier ones are visible.
            positions: [newest tokens], their positions if they are a draft tree. Only a window
                and `alibi` use them, and a window needs them with a narrower mask.
            softcap: Scores become softcap * tanh(score / softcap), before the mask.
            alibi: ALiBi's greatest bias, which is 8 in most models. Each score loses its head's
                slope times the distance between the query and the token.
            sink_logits: [query_heads]. Each joins its head's softmax as a score with no value.
            return_lse: Also return the natural log-sum-exp (LSE) of the scores.
            out: Where to write the output: a writable tensor of its shape, in any float dtype.
            sparse: Changes to the cache's `Sparse` for this call, or False for dense attention.
            blocks: The only blocks that a single query sees: [blocks], [kv_heads, blocks] or
                [query_heads, blocks].
            importance: In a sparse cache, also add each token's weights to its importance.
            queue: Return at once, and fill the result on this queue's thread.

        Returns:
            The output, [queries, query_heads, value_dim], in the framework and dtype of `q`, or
            `out` if it was given. With `return_lse`, the pair of it and the LSE, which is float32
            [queries, query_heads]. A result is a `kvx.Array` if kvx does not know the framework of
            `q`, or if the call is queued and that framework's arrays cannot be filled later.

        Raises:
            ValueError: A shape does not fit, there are more causal queries than tokens, or a query
                needs tokens that the window has freed.
            IndexError: There is no such layer, or no such block.
            CacheFullError: There is no room for `k` and `v`.

        Example:
            >>> seq = kvx.Cache(layers=1, kv_heads=2, head_dim=64).sequence()
            >>> q = np.ones((5, 8, 64), np.float32)
            >>> k = v = np.ones((5, 2, 64), np.float32)
            >>> seq.attend(0, q, k=k, v=v).shape
            (5, 8, 64)
            >>> out, lse = seq.attend(0, q[-1:], return_lse=True)
            >>> out.shape, lse.shape
            ((1, 8, 64), (1, 8))
        """
        if is_tracing():
            from .torch import _steps

            return _steps.attend(
                self,
                layer,
                q,
                k=k,
                v=v,
                causal=causal,
                scale=scale,
                mask=mask,
                positions=positions,
                softcap=softcap,
                alibi=alibi,
                sink_logits=sink_logits,
                return_lse=return_lse,
                out=out,
                sparse=sparse,
                blocks=blocks,
                importance=importance,
                queue=queue,
            )
        # The options go in the order of attend_keywords(), as so many keywords slow a small call.
        result, lse = self._target.attend(
            layer,
            q,
            None if queue is None else native_queue("attend", queue),
            causal,
            return_lse,
            importance,
            scale,
            softcap,
            alibi,
            None if sparse is None else native_override(self._shared.sparse, sparse),
            k,
            v,
            mask,
            positions,
            sink_logits,
            out,
            blocks,
        )
        return attention_results(converter(q, pending=queue is not None), out, result, lse)

    # Reading and writing stored tokens.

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
        """Decode a range of stored tokens.

        Args:
            layer: The layer's index.
            start, stop: The range of tokens; by default all.
            dtype: float32 (the default), float16 or bfloat16, as any framework names it.
            like: A tensor whose framework the results take, and its dtype unless `dtype` is given.
            exact: Show the unquantized copy of the tokens that have one.

        Returns:
            Copies of the keys, [tokens, kv_heads, head_dim], and of the values, [tokens, kv_heads,
            value_dim]. They are `kvx.Array`s unless `like` is given.

        Raises:
            IndexError: The layer does not hold these tokens, or its window has freed some.

        Example:
            >>> seq = kvx.Cache(layers=1, kv_heads=2, head_dim=64, format="int8").sequence()
            >>> k = v = np.ones((5, 2, 64), np.float32)
            >>> seq.append(0, k, v)
            >>> keys, values = seq.read(0, 1, 4, like=k)
            >>> np.allclose(keys, k[1:4], atol=0.05)
            True
        """
        if like is not None:
            like_dtype = _core.take_array("read", "like", like).dtype
            if dtype is None:
                dtype = like_dtype
        code, bits = float_type("read", "float32" if dtype is None else dtype)
        keys, values = self._native.read(layer, start, stop, code, bits, exact)
        convert = converter(like)
        return convert(keys), convert(values)

    def write(self, layer: int, start: int, k: Tensor, v: Tensor) -> None:
        """Replace stored tokens. Forks and views keep the old ones.

        Args:
            layer: The layer's index.
            start: The first token to replace.
            k, v: The new tokens, as `append` takes them.

        Raises:
            ValueError: A shape does not fit the layer.
            IndexError: The layer does not hold these tokens, or its window has freed some.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.write(layer, start, k, v)

    def read_codes(self, layer: int, start: int = 0, stop: int | None = None) -> Codes:
        """Copy a range of tokens as they are stored, without decoding them.

        Args:
            layer: The layer's index.
            start, stop: The range of tokens; by default all.

        Returns:
            The codes and their scales, which `write_codes` takes back.

        Raises:
            IndexError: The layer does not hold these tokens, or its window has freed some.
        """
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
        """Replace stored tokens with codes. Nothing is quantized again.

        Args:
            layer: The layer's index.
            start: The first token to replace.
            keys, values, key_scales, value_scales: The fields of `Codes`, in the shapes and dtypes
                that `read_codes` gives.

        Raises:
            ValueError: A shape does not fit, or scales are missing or not wanted.
            IndexError: The layer does not hold these tokens, or its window has freed some.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.write_codes(layer, start, keys, values, key_scales, value_scales)

    def view(self, layer: int) -> tuple[Array, Array]:
        """Show the stored tokens without a copy.

        Args:
            layer: The layer's index.

        Returns:
            The keys, [tokens, kv_heads, head_dim], and the values, [tokens, kv_heads, value_dim].
            They are read-only, and never change.

        Raises:
            ValueError: The format is not an unrotated float32, float16 or bfloat16, the blocks are
                not consecutive, or the window has freed some. `read` makes a copy instead.
            IndexError: There is no such layer.
        """
        return self._native.view(layer)

    def block_table(self, layer: int) -> Array:
        """Tell where the tokens lie in `Cache.buffers`.

        Token `t` is in slot `table[t // block_size] * block_size + t % block_size`.

        Args:
            layer: The layer's index.

        Returns:
            Read-only int32 [blocks], with -1 for a block that the window has freed. It is current
            until `Cache.generation` changes.

        Raises:
            IndexError: There is no such layer.
        """
        return self._native.block_table(layer)

    # The importance and the anchors of a sparse cache.

    def read_importance(self, layer: int, start: int = 0, stop: int | None = None) -> Array:
        """Copy the importance of a range of tokens.

        Args:
            layer: The layer's index.
            start, stop: The range of tokens; by default all.

        Returns:
            float32 [tokens, kv_heads].

        Raises:
            ValueError: The cache is not sparse, or the layer has a window.
            IndexError: The layer does not hold these tokens.
        """
        return self._native.read_importance(layer, start, stop)

    def write_importance(self, layer: int, start: int, importance: Tensor) -> None:
        """Replace the importance of a range of tokens.

        Args:
            layer: The layer's index.
            start: The first token.
            importance: Floats, [tokens, kv_heads].

        Raises:
            ValueError: The cache is not sparse, the layer has a window, or the shape does not fit.
            IndexError: The layer does not hold these tokens.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.write_importance(layer, start, importance)

    def add_importance(self, layer: int, start: int, importance: Tensor) -> None:
        """Add to the importance of a range of tokens.

        Args:
            layer: The layer's index.
            start: The first token.
            importance: Floats, [tokens, kv_heads].

        Raises:
            ValueError: The cache is not sparse, the layer has a window, or the shape does not fit.
            IndexError: The layer does not hold these tokens.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.add_importance(layer, start, importance)

    def clear_importance(self, layer: int | None = None) -> None:
        """Set the importance of every token to 0.

        Args:
            layer: The layer's index; by default all layers that have no window.

        Raises:
            ValueError: The cache is not sparse, or the layer has a window.
            IndexError: There is no such layer.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.clear_importance(layer)

    def read_anchors(self, layer: int, start: int = 0, stop: int | None = None) -> Array:
        """Copy the anchors of a range of full blocks.

        Args:
            layer: The layer's index.
            start, stop: The range, in blocks; by default all that are full.

        Returns:
            float32 [blocks, anchors, kv_heads, head_dim]. Quest's maximum comes before its minimum.

        Raises:
            ValueError: The cache is not sparse, or the layer has a window.
            IndexError: The layer does not hold these full blocks.
        """
        return self._native.read_anchors(layer, start, stop)

    def write_anchors(self, layer: int, start: int, anchors: Tensor) -> None:
        """Replace the anchors of a range of full blocks, until their keys change.

        Args:
            layer: The layer's index.
            start: The first block.
            anchors: Floats, [blocks, anchors, kv_heads, head_dim].

        Raises:
            ValueError: The cache is not sparse, the layer has a window, or the shape does not fit.
            IndexError: The layer does not hold these full blocks.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.write_anchors(layer, start, anchors)

    def rebuild_anchors(self, layer: int | None = None) -> None:
        """Make the anchors from the stored keys again, which undoes `write_anchors`.

        Args:
            layer: The layer's index; by default all layers that have no window.

        Raises:
            ValueError: The cache is not sparse, or the layer has a window.
            IndexError: There is no such layer.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.rebuild_anchors(layer)

    def chosen_blocks(self, layer: int) -> Array | None:
        """Tell which blocks the layer's latest sparse step saw.

        Args:
            layer: The layer's index.

        Returns:
            int32 [choices, blocks], with one choice for the layer, for each KV head or for each
            query head, as `Sparse.retrieval` says. None if the step saw every block.

        Raises:
            ValueError: The cache is not sparse, or the layer has a window.
            IndexError: There is no such layer.
        """
        return self._native.chosen_blocks(layer)

    def tokens_read(self, layer: int) -> Array | None:
        """Tell how many tokens the layer's latest step with sketches read.

        Args:
            layer: The layer's index.

        Returns:
            int64 [kv_heads]. A head that ran dense has the layer's length. None before the first
            such step.

        Raises:
            ValueError: The cache has no sketches, or the layer has a window.
            IndexError: There is no such layer.
        """
        return self._native.tokens_read(layer)

    def retained_mass(
        self, layer: int, q: Tensor, *, blocks: Indices = None, **options: Any
    ) -> npt.NDArray[np.float32]:
        """Measure how much of one query's dense softmax falls within some blocks.

        Args:
            layer: The layer's index.
            q: [1, query_heads, head_dim].
            blocks: As `Sequence.attend` takes them; by default `chosen_blocks(layer)`. A cache
                with sketches chooses none, so it needs them.
            options: Those options of `Sequence.attend` that shape the scores, such as `scale`.

        Returns:
            A numpy array, [query_heads], of shares from 0 to 1.

        Raises:
            TypeError: An option would change the cache or the kind of result, as `k` or `out` do.
            ValueError: `attend` refuses the arguments, or `chosen_blocks` the layer.
            IndexError: There is no such layer, or no such block.
        """
        if refused := _NOT_FOR_MEASURING & set(options):
            raise TypeError(f"retained_mass: it takes no {min(refused)}, as it only measures.")

        def log_sum_exp(**choice: Any) -> npt.NDArray[np.float32]:
            _, lse = self.attend(layer, q, return_lse=True, **choice, **options)
            return np.asarray(from_dlpack(lse))

        if blocks is None:
            blocks = self.chosen_blocks(layer)
        kept = log_sum_exp(sparse=False) if blocks is None else log_sum_exp(blocks=blocks)
        whole = log_sum_exp(sparse=False)
        with np.errstate(invalid="ignore"):
            shares = np.minimum(np.exp(kept - whole), 1)
        # A head that sees no token has lost nothing.
        shares[whole == -np.inf] = 1
        return np.asarray(shares[-1])

    # Edits.

    def truncate(self, n: int) -> None:
        """Drop the last tokens in every layer. `truncate(len(seq))` undoes an unfinished step.

        Args:
            n: How many tokens to keep.

        Raises:
            ValueError: `n` is not from 0 to `len(seq)`, or is further back than a window can go.
        """
        if is_tracing():
            from .torch import _steps

            _steps.truncate(self._handle, n)
            return
        self._target.truncate(n)

    def accept(self, drafted: int, indices: Indices) -> None:
        """Keep the accepted draft tokens and drop the other drafts, in every layer.

        Args:
            drafted: How many of the last tokens are drafts.
            indices: [accepted], increasing, and counted from the first draft.

        Raises:
            ValueError: The indices do not increase, the drafts reach further back than the sequence
                or its window can go, or the sequence is in mid-step.
            IndexError: An index is not from 0 to `drafted - 1`.
            CacheFullError: There is no room to copy a shared block.

        Example:
            >>> seq = kvx.Cache(layers=1, kv_heads=1, head_dim=1).sequence()
            >>> k = v = np.arange(6, dtype=np.float32).reshape(6, 1, 1)
            >>> seq.append(0, k, v)
            >>> seq.accept(4, [0, 2])
            >>> np.asarray(seq.read(0)[0]).ravel().tolist()
            [0.0, 1.0, 2.0, 4.0]
        """
        self._native.accept(drafted, indices)

    def keep(self, indices: Indices) -> None:
        """Evict all tokens but some, in every layer. It applies no RoPE, and `position` stays.

        Args:
            indices: [kept], increasing: the tokens to keep.

        Raises:
            ValueError: The indices do not increase, or the sequence is in mid-step.
            IndexError: The sequence does not hold a token, or a window has freed it.
            CacheFullError: There is no room to copy a shared block.
        """
        self._native.keep(indices)

    def fork(self) -> Sequence:
        """Make a second sequence with the same tokens, as `copy.copy` and `copy.deepcopy` do.

        Returns:
            The new sequence. The two share their blocks until one writes to them.

        Raises:
            ValueError: The sequence is in mid-step.

        Example:
            >>> seq = kvx.Cache(layers=1, kv_heads=2, head_dim=64).sequence()
            >>> k = v = np.ones((5, 2, 64), np.float32)
            >>> seq.append(0, k, v)
            >>> beam = seq.fork()
            >>> beam.append(0, k, v)
            >>> len(seq), len(beam)
            (5, 10)
        """
        return Sequence._wrap(self._native.fork(), self._shared)

    def _fork_in_mid_step(self) -> Sequence:
        return Sequence._wrap(self._native.fork_in_mid_step(), self._shared)

    def free(self) -> None:
        """Give the blocks back to the cache. Any later use but `free` raises ValueError."""
        self._native.free()

    # Snapshots and prefixes.

    def save(
        self, path: Path, tokens: Any = None, *, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a snapshot for `Cache.load`. It replaces the file atomically and durably.

        Args:
            path: The file, which will be in the safetensors format.
            tokens: The id of every token, [len(seq)], for `kvx.inspect` to give back.
            metadata: Text of your own, which `kvx.inspect` gives back among kvx's.

        Raises:
            TypeError: `metadata` holds something other than text.
            ValueError: `tokens` has another length, `metadata` has a key of kvx's, or the sequence
                is in mid-step.
            SnapshotError: The file cannot be written.
        """
        self._save(path, tokens, metadata, None)

    def _save(
        self, path: Path, tokens: Any, metadata: Any, model_id: str | None, state: bytes = b""
    ) -> None:
        """`save` for the adapters, which know the model's id even if the cache does not."""
        ids = None if tokens is None else token_ids("save", tokens)
        file = path_bytes("save", "path", path)
        _core.save(self._native, file, ids, metadata_text(metadata), model_id, state)

    def publish(self, tokens: Any, *, salt: Salt = None) -> None:
        """Offer the first tokens to `Cache.match`, and to the cache's prefix store if it has one.

        A prefix store that fails gives a RuntimeWarning, and no error.

        Args:
            tokens: The ids of the first tokens, [at most len(seq)]. Only whole blocks are offered.
            salt: Text or bytes for all else that the keys depend on, such as an image or a tenant.

        Raises:
            ValueError: There are more ids than tokens, the sequence is in mid-step, or `keep`,
                `write` or `write_anchors` has changed it.
        """
        self._publish(tokens, salt, [], b"")

    def _publish(self, tokens: Any, salt: Salt, window_ends: list[int], state: bytes) -> None:
        """`publish` for the adapters. src/cpp/cache/prefix/stops.h explains the further options."""
        ids = token_ids("publish", tokens)
        encoded_salt = salt_bytes("publish", salt)
        _core.publish(self._native, ids, encoded_salt, window_ends, state)
        if self._shared.exchange is not None:
            self._shared.exchange.publish(self._native, ids, encoded_salt)

    # Lengths.

    @property
    def position(self) -> int:
        """The next token's RoPE position: the length, plus the tokens that `keep` has evicted."""
        if is_tracing():
            from .torch import _steps

            return _steps.position(self._handle)
        return self._target.position()

    def length(self, layer: int) -> int:
        """Count the tokens in one layer.

        Args:
            layer: The layer's index.

        Returns:
            The count, which in mid-step may be more than `len(seq)`.

        Raises:
            IndexError: There is no such layer.
        """
        if is_tracing():
            from .torch import _steps

            return _steps.length(self._handle, layer)
        return self._target.length(layer)

    def __len__(self) -> int:
        """The tokens that every layer holds."""
        if is_tracing():
            from .torch import _steps

            return _steps.length(self._handle, None)
        return len(self._target)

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
            return f"<kvx.Sequence: {len(self._target)} tokens>"
        except ValueError:
            return "<kvx.Sequence: freed>"
