"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import re
from typing import Any, NamedTuple

from .. import DeviceError, Sparse, _core, _options
from .._sparse import CHOICES, DEFAULTS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COUNT = re.compile(r"(?P<digits>\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}) ?(?P<suffix>[km]?)")
_COUNT_UNITS = {"": 1, "k": 1024, "m": 1024**2}


class Setting(NamedTuple):
    """Some options of a cache, and what the user called them."""

    name: str
    options: dict[str, Any]


def count(text: str) -> int:
    """Such as 4096, 4,096 or 4k, where k is 1,024."""
    if found := _COUNT.fullmatch(text.strip().lower()):
        number = int(found["digits"].replace(",", "")) * _COUNT_UNITS[found["suffix"]]
        if number >= 1:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more, or as in 32k")


def byte_count(text: str) -> int:
    try:
        return _options.byte_count("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("Cache: ")) from None


def format_name(name: str) -> str:
    try:
        return _core.format_name(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def formats(text: str) -> Setting:
    """One format, or KEYS/VALUES."""
    names = [format_name(name) for name in text.split("/", 1)]
    return Setting("/".join(names), {"key_format": names[0], "value_format": names[-1]})


def sparse(text: str) -> Setting:
    """sketch[:THRESHOLD] or ANCHOR:BUDGET, and then any of Sparse's arguments, or a format.

    As in sketch,format=kv4 or quest:4k,retrieval=layer.
    """
    # A comma before a digit belongs to a number, as in quest:4,096.
    first, *assignments = re.split(r",\s*(?=[a-zA-Z])", text.strip())
    anchor, _, amount = first.partition(":")
    settings: dict[str, Any] = {"anchor": anchor}
    if amount and anchor.strip().lower() == "sketch":
        settings["threshold"] = _threshold(amount)
    elif amount:
        settings |= _divide_budget(count(amount))
    settings.update(map(_sparse_option, assignments))
    options = formats(settings.pop("format")).options if "format" in settings else {}
    try:
        rule = Sparse(**settings)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} Write it as in sketch or quest:4096") from None
    return Setting(text.strip(), options | {"sparse": rule})


def _threshold(text: str) -> float:
    # A larger number is a budget, as the other anchors take in this place.
    most = 100
    if re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e-?\d+)?\s*", text.lower()) and float(text) < most:
        return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} must be a threshold under {most}, as in sketch:0.8. The sketch has no budget"
    )


def _divide_budget(tokens: int) -> dict[str, int]:
    first = min(64, tokens // 16)
    last = tokens // 4
    return {"pick_tokens": tokens - first - last, "init_tokens": first, "local_tokens": last}


def _sparse_option(assignment: str) -> tuple[str, str | float]:
    name, _, value = (part.strip().lower() for part in assignment.partition("="))
    if name in CHOICES or name == "format":
        return name, value
    if name not in DEFAULTS:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(DEFAULTS)}, format")
    if name == "threshold":
        return name, _threshold(value)
    if value == "0":
        return name, 0
    return name, count(value)


def _exact_tokens(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*,\s*(\d{1,9})\s*", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} must be two counts, as in 4,32")
    return int(found[1]), int(found[2])


def _device(name: str) -> str:
    try:
        return _core.device_name(name)
    except (ValueError, DeviceError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def after_dashes(remainder: list[str]) -> list[str]:
    """The arguments for another program, without the `--` that argparse leaves before them."""
    return remainder[1:] if remainder[:1] == ["--"] else remainder


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str = "") -> None:
    text = f"{meaning} (default: {default})" if meaning else f"default: {default}"
    parser.add_argument(flag, type=count, default=default, metavar="N", help=text)


def add_block_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exact-tokens",
        type=_exact_tokens,
        metavar="FIRST,LAST",
        help="the tokens that queries see unquantized (default: 4,32 with kv4 or int4)",
    )
    parser.add_argument(
        "--block-size",
        type=count,
        metavar="N",
        help="default: 16, 32 with kv4, or 64 with the sketch",
    )


def _precision(name: str) -> str:
    try:
        return _core.precision_name(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_precision(
    parser: argparse.ArgumentParser, default_text: str = "fast with kv4 or the sketch, else exact"
) -> None:
    parser.add_argument(
        "--precision",
        type=_precision,
        metavar="exact|fast",
        help=f"whether attention may round queries and weights (default: {default_text})",
    )


def add_memory_limit(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--memory-limit", type=byte_count, metavar="SIZE", help=meaning)


def add_dtype(parser: argparse.ArgumentParser, default: str | None, default_text: str) -> None:
    parser.add_argument(
        "--dtype",
        type=format_name,
        choices=("float32", "float16", "bfloat16"),
        default=default,
        help=f"what the model computes in (default: {default_text})",
    )


def add_device(parser: argparse.ArgumentParser, default_text: str) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        metavar="D",
        help=f"cpu, cuda, cuda:N or metal (default: {default_text})",
    )


def add_framework(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--framework",
        type=str.lower,
        default=default,
        choices=("transformers", "mlx"),
        help="what runs the model (default: transformers)",
    )


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=formats,
        metavar="F",
        help=f"the cache's: {', '.join(_core.format_names())}, or KEYS/VALUES (default: --dtype)",
    )
