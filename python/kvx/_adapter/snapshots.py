"""The options that a cache needs to load a snapshot."""

from __future__ import annotations

from .. import _core
from .._arguments import Path
from .._snapshot import inspect
from .layout import ModelLayout
from .model_cache import Options

_SIDE_FORMATS = ("key_format", "value_format")
_MAX_COUNT_DIGITS = 8


def _parse_formats(text: str | None) -> str | list[str] | None:
    """A snapshot names one format, or one for each layer with commas between them."""
    if text and "," in text:
        return text.split(",")
    return text


def _parse_count(text: str) -> int:
    """A count that is damaged reads as 0, and `Cache.load` then says what does not fit."""
    if text.isdecimal() and len(text) <= _MAX_COUNT_DIGITS:
        return int(text)
    return 0


def _saved_exact_tokens(metadata: dict[str, str]) -> tuple[int, int] | None:
    """The `exact_tokens` option of the cache that was saved, or None if the default is right."""
    # Each layer has "FIRST LAST" or "none". All layers with exact tokens have the same counts.
    entries = set(metadata.get("exact_tokens", "none").split(",")) - {"none"}
    if entries:
        counts = [_parse_count(text) for text in min(entries).split()]
        first, last, *_ = [*counts, 0, 0]
        return first, last
    # Some formats have exact tokens by default, so a snapshot without any needs them turned off.
    saved = {name for side in _SIDE_FORMATS for name in metadata.get(side, "").split(",")}
    if any(name in saved and _core.has_exact_tokens(name) for name in _core.format_names()):
        return 0, 0
    return None


def _with_saved_formats(metadata: dict[str, str], options: Options) -> Options:
    """The options with the snapshot's formats and exact tokens, unless they name a format."""
    if any(options.get(name) for name in ("format", *_SIDE_FORMATS)):
        return options
    completed = dict(options)
    for name in _SIDE_FORMATS:
        completed[name] = _parse_formats(metadata.get(name))
    exact_tokens = _saved_exact_tokens(metadata)
    if exact_tokens is not None:
        completed.setdefault("exact_tokens", exact_tokens)
    # Any default block size suits full cohorts, and that of the sketch is larger than theirs.
    cohort_tokens = metadata.get("cohort_tokens")
    if cohort_tokens not in (None, str(_core.default_block_size("kv4"))):
        completed.setdefault("block_size", _parse_count(cohort_tokens))
    return completed


def _saved_window(metadata: dict[str, str], layout: ModelLayout) -> Options:
    """The window that a user has added to the model, if any, with its sinks."""
    saved = [_parse_count(text) or None for text in metadata.get("window", "").split(",")]
    own = [spec.window for spec in layout.layers]
    if len(saved) == 1:
        saved *= len(own)
    is_shifted = "shift" in metadata
    # With a snapshot that does not fit the model, `Cache.load` says so.
    if saved == own or len(saved) != len(own) or (any(own) and not is_shifted):
        return {}
    sink_tokens = _parse_count(metadata.get("sink_tokens", ""))
    return {"window": saved, "sink_tokens": sink_tokens, "shift": is_shifted}


def with_saved_options(path: Path, layout: ModelLayout, options: Options) -> Options:
    """The options, with the snapshot's in place of those that are not given."""
    metadata = inspect(path, verify=False).metadata
    completed = dict(_with_saved_formats(metadata, options))
    for name, value in _saved_window(metadata, layout).items():
        if completed.get(name) is None:
            completed[name] = value
    return completed
