"""Tables in Markdown, which read well in a terminal and paste into the docs."""

from __future__ import annotations

from collections.abc import Iterable


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
