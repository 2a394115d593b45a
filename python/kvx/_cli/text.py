"""Text files as people save them, and sizes and tables as people read them."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterable
from pathlib import Path

from .errors import UserError

MAX_TEXT_BYTES = 64 << 20  # about 16 million tokens
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows by the zero in every other byte of Latin text.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4 and min(even, odd) <= len(data) // 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_text(name: str) -> str:
    """A file's text with plain newlines. The name "-" is standard input."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise UserError(f"{name} is over the limit of {size_text(MAX_TEXT_BYTES)}. Shorten it.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name} is not {encoding.removesuffix('-sig').upper()} text: byte {error.start} is "
            f"{error.object[error.start]:#04x}. Save it as plain text in UTF-8."
        ) from None
    if "\0" in text:
        raise UserError(f"{name} holds zero bytes, so it is not text. Save it as plain UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
