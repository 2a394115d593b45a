"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import re

from .. import DeviceError, _core, _options


def format_name(name: str) -> str:
    try:
        return _core.format_name(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    """Such as 4096, 4,096 or 4k, where k is 1,024."""
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}) ?([km]?)", text.strip().lower())
    number = (
        int(re.sub("[,_]", "", found[1])) * 1024 ** " km".index(found[2] or " ") if found else 0
    )
    if number < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} must be a whole number, 1 or more, or as in 32k"
        )
    return number


def byte_count(text: str) -> int:
    try:
        return _options.byte_count("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("Cache: ")) from None


def _device(name: str) -> str:
    try:
        return _core.device_name(name)
    except (ValueError, DeviceError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_device(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--device", type=_device, metavar="D", help=f"cpu or metal (default: {default})"
    )
