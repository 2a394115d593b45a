"""Operations on memory that the caller owns.

Indices are lists, or int32 or int64 tensors. Those on the host are all checked before
anything is written. With CUDA pools they may also be on the GPU: what has a bad one is then
skipped, and `kvx.cuda.synchronize` raises IndexError.
"""

from __future__ import annotations

from collections.abc import Sequence as _List
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any
from typing import Literal as _Literal
from typing import overload as _overload

from . import _core, _frameworks, _options, _pool_options
from ._sequence import ScoreOptions as _ScoreOptions
from ._tracing import is_tracing as _is_tracing
from ._typing import Indices as _Indices
from ._typing import OutT as _OutT
from ._typing import Tensor as _Tensor
from ._typing import TensorT as _TensorT

if _TYPE_CHECKING:
    from typing_extensions import Unpack as _Unpack

__all__ = ["accept_drafts", "copy_slots", "merge_attention", "paged_attention", "rotate", "store"]


def store(
    k: _Tensor,
    v: _Tensor,
    k_pool: _Tensor,
    v_pool: _Tensor,
    slots: _Indices,
    *,
    format: str | None = None,
    key_format: str | None = None,
    value_format: str | None = None,
    key_scale: _Tensor = None,
    value_scale: _Tensor = None,
) -> None:
    """Put rows into slots of two pools, cast or quantized to what each pool holds.

    Args:
        k, v: [rows, heads, dim]. Rows that have their pool's dtype are copied as they are, unless
            it has a format. Any others must be float32, float16 or bfloat16.
        k_pool, v_pool: Writable, [slots, heads, dim] or [blocks, block_size, heads, dim]. With a
            format, they may be uint8, and the last axis then has a row's bytes.
        slots: [rows]. Row i goes to slot slots[i], or nowhere if that is -1. Of several rows for
            one slot, the last wins.
        format: How to encode the rows, such as "q8_0"; by default, as the pool's dtype says. They
            are not rotated.
        key_format, value_format: Replace `format` for the keys or the values.
        key_scale, value_scale: For an int8 pool, which needs it, or an fp8 pool: a number, or one
            for each head. int8 also takes a writable float32 tensor that is shaped like the pool
            without its last axis. Each row's own scale is then computed, and stored there.

    Raises:
        TypeError: The rows cannot be cast to their pool's dtype, or the format has another one.
        ValueError: The shapes do not fit, the format is unknown, a scale is missing or not wanted,
            or a pool is read-only.
        IndexError: The pools have no such slot.

    Example:
        >>> k_pool, v_pool = np.zeros((2, 4, 1, 1), np.float32)
        >>> k = v = np.ones((2, 1, 1), np.float32)
        >>> kvx.ops.store(k, v, k_pool, v_pool, [3, 1])
        >>> k_pool.ravel().tolist()
        [0.0, 1.0, 0.0, 1.0]
    """
    if _is_tracing():
        from .torch import _pools

        _pools.store(
            k,
            v,
            k_pool,
            v_pool,
            slots,
            format=format,
            key_format=key_format,
            value_format=value_format,
            key_scale=key_scale,
            value_scale=value_scale,
        )
        return
    key_format, value_format = _pool_options.pool_formats("store", format, key_format, value_format)
    if key_scale is not None or value_scale is not None:
        key_scale = _pool_options.written_scale("key_scale", key_scale)
        value_scale = _pool_options.written_scale("value_scale", value_scale)
    _core.store(k, v, k_pool, v_pool, slots, key_format, value_format, key_scale, value_scale)


def copy_slots(pools: _List[_Tensor], dst: _Indices, src: _Indices) -> None:
    """In every pool, make row dst[i] what row src[i] held before the call.

    Args:
        pools: Writable tensors, each [slots, ...].
        dst, src: [moves], the slots to write and those to read.

    Raises:
        ValueError: `dst` and `src` differ in length, or a pool is read-only.
        IndexError: The smallest pool has no such slot.
    """
    if _is_tracing():
        from .torch import _pools

        _pools.copy_slots(pools, dst, src)
        return
    _core.copy_slots(pools, dst, src)


def accept_drafts(
    pools: _List[_Tensor],
    offsets: _Indices,
    indices: _Indices,
    lengths: _Indices,
    *,
    rewind: int = 0,
    rewinds: _Indices = None,
    slot_remap: _Indices = None,
    batch_slots: _Indices = None,
    block_table: _Indices = None,
    layout: str = "NHD",
) -> None:
    """Pack each request's accepted draft tokens together, in all the pools.

    For request i, with all reads before any write:

        row  = slot_remap[i], or i
        base = lengths[row] - rewind - rewinds[batch_slots[i], or i]
        position base + j of sequence `row` gets old position base + indices[offsets[i] + j]

    Args:
        pools: Writable tensors, each [sequences, tokens, heads, dim] or, with `block_table`,
            [blocks, block_size, heads, dim].
        offsets: [requests + 1]. Request i accepts indices[offsets[i] : offsets[i + 1]].
        indices: The accepted drafts of all requests, each counted from its request's first draft.
        lengths: [sequences], with the drafts included. They do not change.
        rewind: How many of each sequence's last tokens are drafts.
        rewinds: More drafts than `rewind`, for each request.
        slot_remap: [requests], each request's sequence.
        batch_slots: [requests], each request's entry in `rewinds`.
        block_table: [sequences, blocks], for paged pools.
        layout: "NHD", or "HND" if the middle axes of the pools are swapped.

    Raises:
        ValueError: The shapes, the offsets or the rewinds do not fit, or a pool is read-only.
        IndexError: An index, a length or a block is out of range.
    """
    if _is_tracing():
        from .torch import _pools

        _pools.accept_drafts(
            pools,
            offsets,
            indices,
            lengths,
            rewind=rewind,
            rewinds=rewinds,
            slot_remap=slot_remap,
            batch_slots=batch_slots,
            block_table=block_table,
            layout=layout,
        )
        return
    name = str(layout).strip().upper()
    if name not in ("NHD", "HND"):
        raise ValueError(f"accept_drafts: layout is {layout!r} but must be 'NHD' or 'HND'.")
    _core.accept_drafts(
        pools,
        offsets,
        indices,
        lengths,
        rewind=rewind,
        rewinds=rewinds,
        slot_remap=slot_remap,
        batch_slots=batch_slots,
        block_table=block_table,
        head_major=name == "HND",
    )


class _PoolOptions(_ScoreOptions, total=False):
    key_scale: _Tensor
    value_scale: _Tensor
    window: int | None
    sink_tokens: int
    format: str | None
    key_format: str | None
    value_format: str | None
    precision: str


@_overload
def paged_attention(
    q: _TensorT,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    return_lse: _Literal[False] = False,
    out: None = None,
    **options: _Unpack[_PoolOptions],
) -> _TensorT: ...
@_overload
def paged_attention(
    q: _TensorT,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    return_lse: _Literal[True],
    out: None = None,
    **options: _Unpack[_PoolOptions],
) -> tuple[_TensorT, _TensorT]: ...
@_overload
def paged_attention(
    q: _TensorT,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    return_lse: _Literal[False] = False,
    out: _OutT,
    **options: _Unpack[_PoolOptions],
) -> _OutT: ...
@_overload
def paged_attention(
    q: _TensorT,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    return_lse: _Literal[True],
    out: _OutT,
    **options: _Unpack[_PoolOptions],
) -> tuple[_OutT, _TensorT]: ...
@_overload
def paged_attention(
    q: _TensorT,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    return_lse: bool = False,
    out: _Any = None,
    **options: _Unpack[_PoolOptions],
) -> _Any: ...
def paged_attention(
    q: _Tensor,
    k_pool: _Tensor,
    v_pool: _Tensor,
    block_table: _Indices,
    lengths: _Indices,
    *,
    key_scale: _Tensor = None,
    value_scale: _Tensor = None,
    window: int | None = None,
    sink_tokens: int = 0,
    causal: bool = True,
    scale: float | None = None,
    mask: _Tensor = None,
    positions: _Indices = None,
    softcap: float | None = None,
    sink_logits: _Tensor = None,
    return_lse: bool = False,
    out: _Tensor = None,
    alibi: float | None = None,
    format: str | None = None,
    key_format: str | None = None,
    value_format: str | None = None,
    precision: str = "exact",
) -> _Any:
    """Compute attention over paged pools. `Sequence.attend` describes the other options.

    Args:
        q: [batch, queries, query_heads, dim]. The queries are each sequence's last tokens.
        k_pool, v_pool: [blocks, block_size, kv_heads, dim] with a contiguous last axis, in float32,
            float16, bfloat16, int8 or float8_e4m3fn. With a format, they may be uint8, and the
            last axis then has a row's bytes.
        block_table: [batch, blocks]. Entries that no query needs are never read.
        lengths: [batch], the queries' own tokens included.
        key_scale, value_scale: What multiplies the codes of an int8 or fp8 pool: a number, one for
            each head, or float32 [blocks, block_size, kv_heads]. For fp8 the default is 1.
        window: A query sees only this many tokens, itself included.
        sink_tokens: The first tokens, which the window never hides.
        mask, positions: As `Batch.attend` takes them.
        format: What the pools hold, such as "q8_0", in rows that are not rotated.
        key_format, value_format: Replace `format` for the keys or the values.
        precision: "exact" or "fast", as for a `Cache`.

    Returns:
        The output, [batch, queries, query_heads, dim of `v_pool`], in the framework and dtype of
        `q`, or `out` if it was given. With `return_lse`, the pair of it and the log-sum-exp, which
        is float32 [batch, queries, query_heads].

    Raises:
        TypeError: A tensor has a dtype that is not listed here.
        ValueError: The shapes do not fit, an int8 pool has no scale, or a float pool has one.
        IndexError: A length is more than the table holds, or the pools have no such block.

    Example:
        >>> k_pool, v_pool = np.ones((2, 8, 16, 2, 64), np.float32)
        >>> q = np.ones((1, 1, 4, 64), np.float32)
        >>> kvx.ops.paged_attention(q, k_pool, v_pool, block_table=[[3, 4]], lengths=[20]).shape
        (1, 1, 4, 64)
    """
    if _is_tracing():
        from .torch import _pools

        return _pools.paged_attention(
            q,
            k_pool,
            v_pool,
            block_table,
            lengths,
            key_scale=key_scale,
            value_scale=value_scale,
            window=window,
            sink_tokens=sink_tokens,
            causal=causal,
            scale=scale,
            mask=mask,
            positions=positions,
            softcap=softcap,
            sink_logits=sink_logits,
            return_lse=return_lse,
            out=out,
            alibi=alibi,
            format=format,
            key_format=key_format,
            value_format=value_format,
            precision=precision,
        )
    key_format, value_format = _pool_options.pool_formats(
        "paged_attention", format, key_format, value_format
    )
    result, lse = _core.paged_attention(
        q,
        k_pool,
        v_pool,
        block_table,
        lengths,
        _pool_options.pool_scale("paged_attention", "key_scale", key_scale),
        _pool_options.pool_scale("paged_attention", "value_scale", value_scale),
        window,
        sink_tokens,
        key_format,
        value_format,
        _options.precision(precision),
        causal=causal,
        scale=scale,
        mask=mask,
        positions=positions,
        softcap=softcap,
        alibi=alibi,
        sink_logits=sink_logits,
        return_lse=return_lse,
        out=out,
    )
    return _frameworks.attention_results(_frameworks.converter(q), out, result, lse)


@_overload
def merge_attention(
    outs: list[_TensorT] | tuple[_TensorT, ...], lses: _Tensor
) -> tuple[_TensorT, _TensorT]: ...
@_overload
def merge_attention(outs: _TensorT, lses: _Tensor) -> tuple[_TensorT, _TensorT]: ...
def merge_attention(outs: _Tensor, lses: _Tensor) -> tuple[_Tensor, _Tensor]:
    """Combine attention over separate parts of the tokens into attention over all of them.

    Give `sink_logits` to only one of the parts.

    Args:
        outs: Each part's output, [..., heads, dim], in a list or stacked along a first axis.
        lses: Each part's log-sum-exp, [..., heads], likewise.

    Returns:
        The output and the float32 log-sum-exp, shaped like one part's, in the framework of `outs`.

    Raises:
        TypeError: A tensor does not hold floats.
        ValueError: There is no part, or the parts differ in number or shape.

    Example:
        >>> outs = [np.full((1, 1), 2, np.float32), np.full((1, 1), 4, np.float32)]
        >>> lses = [np.zeros(1, np.float32), np.zeros(1, np.float32)]
        >>> out, lse = kvx.ops.merge_attention(outs, lses)
        >>> out.tolist()
        [[3.0]]
    """
    if _is_tracing():
        from .torch import _pools

        return _pools.merge_attention(outs, lses)
    out, lse = _core.merge_attention(outs, lses)
    like = outs[0] if isinstance(outs, list | tuple) else outs
    convert = _frameworks.converter(like)
    return convert(out), convert(lse)


def rotate(x: _TensorT) -> _TensorT:
    """Rotate the last axis as the rows of a rotated plane are. Rotating twice gives `x` back.

    Args:
        x: [..., dim] in float32, float16 or bfloat16.

    Returns:
        A new tensor with the shape, the dtype and the framework of `x`.

    Raises:
        TypeError: `x` has another dtype.
        ValueError: The last axis is missing, empty or longer than a head can be.
    """
    rotated: _TensorT
    if _is_tracing():
        from .torch import _pools

        rotated = _pools.rotate(x)
        return rotated
    convert = _frameworks.converter(x)
    rotated = convert(_core.rotate(x))
    return rotated
