"""Text files as people save them, and sizes as people read them."""

from __future__ import annotations

import codecs
import io
import re
import sys
from pathlib import Path

from .errors import UserError

MAX_TEXT_MIB = 64  # about 16 million tokens
MAX_TEXT_BYTES = MAX_TEXT_MIB << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No text has these control characters. UTF-16 with no mark can be valid UTF-8, and then shows them:
# they are the high bytes of the Latin, Greek, Cyrillic, Hebrew and Arabic letters.
_NOT_TEXT = re.compile("[\x00-\x06]")


def read_text(name: str) -> str:
    """A file's text with plain newlines. It is UTF-8, unless a byte-order mark says otherwise."""
    data = _read_bytes(name)
    marked = (encoding for mark, encoding in _MARKED_ENCODINGS.items() if data.startswith(mark))
    encoding = next(marked, "utf-8-sig")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name} is not {encoding.removesuffix('-sig').upper()} text: byte {error.start} is "
            f"{error.object[error.start]:#04x}. Save it as plain text in UTF-8."
        ) from None
    if control := _NOT_TEXT.search(text):
        raise UserError(
            f"{name} holds the control character {ord(control[0]):#04x}, so it is not text, or is "
            "UTF-16 or UTF-32 with no byte-order mark. Save it as plain text in UTF-8."
        )
    return text


def _read_bytes(name: str) -> bytes:
    """The name "-" is standard input."""
    try:
        if name == "-":
            data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
        else:
            with Path(name).expanduser().open("rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise UserError(f"{name} is over the limit of {MAX_TEXT_MIB:.1f} MiB. Shorten it.")
    return data


def size_text(size: float) -> str:
    """Such as "1.5 MiB". Only the commands that load a model may call it: it needs their extras."""
    import humanize

    return humanize.naturalsize(size, binary=True).replace("Byte", "byte")


def printable(line: str) -> str:
    """Escape a line that has control characters, so that a file cannot steer the terminal."""
    return line if line.isprintable() else ascii(line)[1:-1]
