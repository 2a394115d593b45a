"""kvx.Cache: the memory that sequences share."""

from __future__ import annotations

from collections.abc import Iterable
from collections.abc import Sequence as List
from dataclasses import dataclass
from typing import Any

from . import _core, _options, _sparse
from ._arguments import Path, Salt, path_bytes, salt_bytes, token_ids
from ._batch import Batch
from ._core import Array
from ._rope import Rope, native_shifts
from ._sequence import Sequence, Shared
from ._sparse import Sparse
from ._stores.exchange import Exchange
from ._stores.store import PrefixStore
from ._tracing import leave_graph


@dataclass(frozen=True, slots=True)
class Stats:
    """What a cache holds, over all its layers.

    Attributes:
        used_bytes: The blocks that a sequence, a view or a published prefix holds, and the
            recurrent states of an adapter's prefixes.
        resident_bytes: The used blocks in memory, and the free ones whose pages kvx still has.
        reserved_bytes: Address space, which takes no memory until it is used.
        used_blocks: The number of used blocks.
        free_blocks: The number of free blocks within the reserved space.
        sequences: The number of sequences that have not been freed.
        spilled_bytes: The used bytes that have spilled.
        prefix_blocks: The used blocks that a published prefix holds.
        prefix_hits: The calls of `match` that found tokens.
        prefix_hit_tokens: The tokens that those calls found.
        exact_bytes: The copies of exact tokens, which `memory_limit` counts but no other figure.
        available_tokens: The most that a new sequence could take in one step, with unused prefixes
            evicted. It is whole blocks. It is None without `memory_limit`, and with spilling.
    """

    used_bytes: int
    resident_bytes: int
    reserved_bytes: int
    used_blocks: int
    free_blocks: int
    sequences: int
    spilled_bytes: int = 0
    prefix_blocks: int = 0
    prefix_hits: int = 0
    prefix_hit_tokens: int = 0
    exact_bytes: int = 0
    available_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Buffers:
    """One layer's planes, for a host's own kernels. A value is its code times its scale.

    `buffers["keys"]` is the same as `buffers.keys`.

    Attributes:
        keys, values: The codes, [slots, kv_heads, dim]. For a packed format such as q8_0, the last
            axis is the row's bytes.
        key_scales, value_scales: float32 [slots, kv_heads] where each token has its own scale, and
            else None.
        key_static_scales, value_static_scales: One for each head where the scales are static, and
            else None.
        key_format, value_format: The formats' names.
        keys_rotated, values_rotated: Whether the rows went through `kvx.ops.rotate`.
    """

    keys: Array
    values: Array
    key_scales: Array | None
    value_scales: Array | None
    key_static_scales: tuple[float, ...] | None
    value_static_scales: tuple[float, ...] | None
    key_format: str
    value_format: str
    keys_rotated: bool
    values_rotated: bool

    def __getitem__(self, name: str) -> Any:
        if name not in self.__slots__:
            raise KeyError(f"buffers has no {name!r}. It has {', '.join(self.__slots__)}.")
        return getattr(self, name)


class Cache:
    """Paged keys and values for any number of sequences of one model.

    `kv_heads`, `head_dim`, `value_dim`, `window`, `shift`, the formats and the scales also take a
    list with one value for each layer.

    Args:
        layers: The number of layers that store keys and values.
        kv_heads: The number of heads of the keys and the values.
        head_dim: The width of one head's key.
        format: How tokens are stored, such as float16, int8 or kv4. docs/formats.md lists them.
        key_format, value_format: Replace `format` for the keys or the values.
        value_dim: The width of V, if it is not `head_dim`.
        key_scale, value_scale: Static scales for int8 and fp8: a number, or one for each head.
        precision: "fast" lets a CPU round queries and weights, by less than the format rounds keys
            and values. "exact" does not. By default, only layers with kv4 or sketches are fast.
        rotate: Whether to store rows Hadamard-rotated. By default kv4, int4 and unscaled int8.
        exact_tokens: Each query sees this many (first, last) tokens unquantized. The default is
            (4, 32) with kv4 or int4.
        window: A query sees only this many tokens, itself included. Older blocks are freed.
        sink_tokens: The first tokens, which a window never hides.
        shift: The model's `Rope`, with which the sinks stand just before the window for ever. In a
            list, None makes a layer's window show no sinks.
        max_rollback: How many tokens a sequence with a window can always take back.
        block_size: Tokens in a block, the unit of allocation and sharing: 16, or 32 with kv4,
            or 64 with sketches.
        device: One of `kvx.devices()`.
        memory_limit: Bytes, or text such as "2GiB". Past it: `spill_dir`, or `CacheFullError`.
        spill_dir: A folder for the layers that do not fit in memory.
        spill_to_host: For CUDA: those layers go to the host's memory instead.
        sparse: A `Sparse`, so that a single query sees only some tokens.
        model_id: Whose keys and values these are. Snapshots and shared prefixes must agree on it.
        prefix_store: A folder, a URL or a `PrefixStore`, through which processes share prefixes.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range or unknown, or does not go with another.
        DeviceError: The device is not available.

    Example:
        >>> cache = kvx.Cache(layers=2, kv_heads=2, head_dim=64, format="int8", memory_limit="1GiB")
        >>> seq = cache.sequence()
        >>> q = np.ones((100, 8, 64), np.float32)
        >>> k = v = np.ones((100, 2, 64), np.float32)
        >>> for layer in range(cache.layers):
        ...     out = seq.attend(layer, q, k=k, v=v)
        >>> len(seq)
        100
    """

    __slots__ = ("__weakref__", "_block_size", "_device", "_layers", "_shared", "_target")

    def __init__(
        self,
        layers: int,
        kv_heads: int | List[int],
        head_dim: int | List[int],
        *,
        format: str | List[str] = _core.DEFAULT_FORMAT,
        key_format: str | List[str | None] | None = None,
        value_format: str | List[str | None] | None = None,
        value_dim: int | List[int | None] | None = None,
        key_scale: Any = None,
        value_scale: Any = None,
        precision: str | None = None,
        rotate: bool | None = None,
        exact_tokens: tuple[int, int] | None = None,
        window: int | List[int | None] | None = None,
        sink_tokens: int = 0,
        shift: Rope | List[Rope | None] | None = None,
        max_rollback: int = _core.DEFAULT_MAX_ROLLBACK,
        block_size: int | None = None,
        device: str = _core.DEFAULT_DEVICE,
        memory_limit: int | str | None = None,
        spill_dir: Path | None = None,
        spill_to_host: bool = False,
        sparse: Sparse | bool | None = None,
        model_id: str | None = None,
        prefix_store: Path | PrefixStore | None = None,
    ) -> None:
        layers = _options.layer_count(layers)
        self._layers = layers
        self._device = _core.device_name(str(device))

        heads = _options.per_layer("kv_heads", kv_heads, layers, _options.integer)
        key_dims = _options.per_layer("head_dim", head_dim, layers, _options.integer)
        value_dims = _options.or_default("value_dim", value_dim, key_dims, _options.integer)
        formats = _options.per_layer("format", format, layers, _options.format_name)
        rotate = _options.optional_flag("rotate", rotate)

        key_formats = _options.or_default("key_format", key_format, formats, _options.format_name)
        value_formats = _options.or_default(
            "value_format", value_format, formats, _options.format_name
        )
        sparse = _sparse.checked("Cache", sparse)
        if block_size is None and _sparse.is_sketch(sparse):
            block_size = _core.SKETCH_TOKENS
        elif block_size is None:
            block_size = max(map(_core.default_block_size, {*key_formats, *value_formats}))
        self._block_size = _options.integer("block_size", block_size)

        def encodings(
            side: str, dims: list[int], names: list[str], side_scale: Any
        ) -> list[_core.Encoding]:
            """Each layer's encoding of its keys, or of its values."""
            scales = _options.static_scales(f"{side}_scale", side_scale, heads)
            return [
                _core.Encoding(dim=dim, format=name, static_scales=head_scales, rotate=rotate)
                for dim, name, head_scales in zip(dims, names, scales, strict=True)
            ]

        keys = encodings("key", key_dims, key_formats, key_scale)
        values = encodings("value", value_dims, value_formats, value_scale)
        no_windows: list[int | None] = [None] * layers
        windows = _options.or_default("window", window, no_windows, _options.integer)
        shifts = native_shifts(shift, windows)

        model_id = _options.model_id(model_id)
        if prefix_store is not None and not model_id:
            raise ValueError(
                "Cache: prefix_store needs model_id, so that no other model's keys are taken. "
                "Give one, or use an adapter's match(model, tokens), which derives it."
            )
        if not isinstance(prefix_store, PrefixStore | None):
            prefix_store = PrefixStore(prefix_store)
        if memory_limit is not None:
            memory_limit = _options.byte_count("memory_limit", memory_limit)
        self._target = _core.Cache(
            layers=[
                _core.LayerOptions(
                    kv_heads=heads[i],
                    keys=keys[i],
                    values=values[i],
                    window=windows[i],
                    shift=shifts[i],
                )
                for i in range(layers)
            ],
            block_size=self._block_size,
            device=self._device,
            memory_limit=memory_limit,
            sink_tokens=_options.integer("sink_tokens", sink_tokens),
            max_rollback=_options.integer("max_rollback", max_rollback),
            spill_dir=None if spill_dir is None else _options.folder("spill_dir", spill_dir),
            model_id=model_id,
            exact_tokens=_options.exact_tokens(exact_tokens),
            sparse=None if sparse is None else _sparse.native_options(sparse),
            spill_to_host=bool(_options.optional_flag("spill_to_host", spill_to_host)),
            precision=None if precision is None else _options.precision(precision),
        )
        exchange = None if prefix_store is None else Exchange(self._native, prefix_store)
        distinct_dims = value_dims if len(set(value_dims)) > 1 else value_dims[:1]
        self._shared = Shared(exchange, sparse, tuple(distinct_dims))

    @property
    def _native(self) -> _core.Cache:
        """What the calls that are no operators of torch's work on."""
        leave_graph()
        return self._target

    @property
    def layers(self) -> int:
        """The number of layers."""
        return self._layers

    @property
    def block_size(self) -> int:
        """The number of tokens in a block."""
        return self._block_size

    @property
    def device(self) -> str:
        """The full name of the device, such as "cpu" or "cuda:0"."""
        return self._device

    @property
    def generation(self) -> int:
        """A number that changes whenever `buffers` or a `block_table` may be out of date."""
        return self._native.generation()

    def sequence(self) -> Sequence:
        """Start a sequence.

        Returns:
            An empty sequence, which takes no block until it gets tokens.
        """
        return Sequence._wrap(self._native.sequence(), self._shared)

    def load(self, path: Path) -> Sequence:
        """Read a snapshot that `Sequence.save` wrote, on any device.

        The block size may differ, unless with kv4 only one of the two is a multiple of 32.

        Args:
            path: The snapshot's file.

        Returns:
            A new sequence with its tokens.

        Raises:
            SnapshotError: The file cannot be read, is damaged, or is from a cache with another
                geometry, format or model id.
            CacheFullError: There is no room for its tokens.

        Example:
            >>> import tempfile
            >>> cache = kvx.Cache(layers=1, kv_heads=2, head_dim=64)
            >>> seq = cache.sequence()
            >>> k = v = np.ones((5, 2, 64), np.float32)
            >>> seq.append(0, k, v)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     seq.save(f"{folder}/prompt.safetensors")
            ...     cache.load(f"{folder}/prompt.safetensors")
            <kvx.Sequence: 5 tokens>
        """
        return self._load(path)[0]

    def _load(self, path: Path) -> tuple[Sequence, bytes]:
        """`load` for the adapters, which also get the state that they saved."""
        native, state = _core.load(self._native, path_bytes("load", "path", path))
        return Sequence._wrap(native, self._shared), state

    def match(self, tokens: Any, *, salt: Salt = None) -> Sequence:
        """Start a sequence from the longest known prefix of a prompt, without a copy.

        It looks among the published prefixes, and in the prefix store if the cache has one. A
        store that fails gives a RuntimeWarning, and no error.

        Args:
            tokens: The ids of the prompt, [tokens].
            salt: Only prefixes that were published with this salt match.

        Returns:
            A new sequence, which may be empty. It holds whole blocks, and never all the tokens:
            its `len` says where to go on.

        Raises:
            TypeError: `tokens` is not the integer ids of one sequence, or `salt` is not text or
                bytes.

        Example:
            >>> cache = kvx.Cache(layers=1, kv_heads=2, head_dim=64, block_size=16)
            >>> seq = cache.sequence()
            >>> k = v = np.ones((40, 2, 64), np.float32)
            >>> seq.append(0, k, v)
            >>> seq.publish(range(40))
            >>> len(cache.match(range(50)))
            32
        """
        ids, encoded_salt = self._fetch_prefix(tokens, salt)
        return Sequence._wrap(_core.match(self._native, ids, encoded_salt), self._shared)

    def _fetch_prefix(self, tokens: Any, salt: Salt) -> tuple[Array, bytes]:
        """Bring in what the prefix store has of a prompt. Returns the ids and the salt for C++."""
        ids = token_ids("match", tokens)
        encoded_salt = salt_bytes("match", salt)
        if self._shared.exchange is not None:
            self._shared.exchange.fetch(ids, encoded_salt)
        return ids, encoded_salt

    def _resume(
        self, tokens: Any, salt: Salt, needs_stop: bool, unsplit: list[tuple[int, int]]
    ) -> tuple[Sequence, bytes]:
        """`match` for the adapters. src/cpp/cache/prefix/stops.h explains the further options."""
        ids, encoded_salt = self._fetch_prefix(tokens, salt)
        native, state = _core.resume(self._native, ids, encoded_salt, needs_stop, unsplit)
        return Sequence._wrap(native, self._shared), state

    def _known_length(self, tokens: Any, salt: Salt) -> int:
        """Where these tokens part from all that have been published, rounded down to a block."""
        ids = token_ids("match", tokens)
        return _core.known_length(self._native, ids, salt_bytes("match", salt))

    def batch(self, sequences: Iterable[Sequence]) -> Batch:
        """Group sequences, so that they step together.

        Args:
            sequences: Distinct sequences of this cache, of any lengths.

        Returns:
            The batch. The sequences can still be used on their own.

        Raises:
            TypeError: An entry is no `Sequence`.
            ValueError: A sequence is listed twice, was freed or belongs to another cache.
        """
        if not isinstance(sequences, Iterable):
            raise TypeError(f"batch: sequences is {sequences!r} but must be a list of sequences.")
        members = tuple(sequences)
        for place, member in enumerate(members):
            if not isinstance(member, Sequence):
                raise TypeError(
                    f"batch: entry {place} is of type {type(member).__name__}, but must come from "
                    "cache.sequence() or fork()."
                )
        native = self._native.batch([member._native for member in members])
        return Batch._wrap(native, members, self._shared)

    def reserve(self, tokens: int) -> None:
        """Make room ahead of time, so that appending moves no plane.

        Args:
            tokens: How many more tokens to make room for.

        Raises:
            ValueError: `tokens` is negative.
            CacheFullError: There is no room for that many.
        """
        self._native.reserve(tokens)

    def clear(self) -> None:
        """Release all memory, files and prefixes. The sequences stay usable, and are empty."""
        self._native.clear()

    def release_memory(self, *, spill: bool = False) -> int:
        """Answer a memory warning: drop unused prefixes, and return free pages to the system.

        Args:
            spill: Also move all the rest to `spill_dir`.

        Returns:
            The fall in resident bytes.

        Raises:
            ValueError: `spill` is asked for, but the cache has nowhere to spill to.
            CacheFullError: The disk has no room.
        """
        return self._native.release_memory(spill)

    def buffers(self, layer: int) -> Buffers:
        """Show a layer's planes without a copy. `Sequence.block_table` finds tokens in them.

        Args:
            layer: The layer's index.

        Returns:
            The planes. They are always safe to read, and current until `generation` changes.

        Raises:
            IndexError: There is no such layer.
        """
        keys, values = self._native.buffers(layer)
        return Buffers(
            keys=keys["codes"],
            values=values["codes"],
            key_scales=keys["scales"],
            value_scales=values["scales"],
            key_static_scales=tuple(keys["static_scales"]) or None,
            value_static_scales=tuple(values["static_scales"]) or None,
            key_format=keys["format"],
            value_format=values["format"],
            keys_rotated=keys["rotated"],
            values_rotated=values["rotated"],
        )

    def stats(self) -> Stats:
        """Count what the cache holds.

        Returns:
            The figures at this moment.
        """
        return Stats(**self._native.stats())

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<kvx.Cache: {self._layers} layers, {stats.sequences} sequences, "
            f"{stats.used_bytes:,} bytes>"
        )
