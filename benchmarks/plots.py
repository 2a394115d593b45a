"""Draws time against length from the tables in docs/performance.md, so that the two agree."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

Lines = dict[str, list[tuple[float, float]]]

KVX_COLORS = ["#0a3069", "#1f6feb", "#54aeff"]
PEER_COLORS = ["#57606a", "#bc4c00", "#9aa4ae"]


def rows_under(page: str, heading: str) -> list[dict[str, str]]:
    """The rows of all the tables that the first command under a heading has printed."""
    block = page.partition(f"\n## {heading}\n")[2].partition("<!-- end -->")[0]
    tables = [part for part in block.split("\n\n") if part.startswith("|")]
    rows = []
    for table in tables:
        header, _, *body = ([x.strip() for x in line.split("|")] for line in table.splitlines())
        rows += [dict(zip(header, cells, strict=True)) for cells in body]
    return rows


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def llama_lines(page: str) -> Lines:
    lines: Lines = defaultdict(list)
    for row in rows_under(page, "llama.cpp"):
        for column in ("Stock", "kvx") if row["Work"] == "decode" else ():
            lines[f"{column.lower()}, {row['Cache']}"].append(
                (number(row["Depth"]), number(row[column]))
            )
    return lines


def transformers_lines(page: str) -> Lines:
    lines: Lines = defaultdict(list)
    for row in rows_under(page, "A whole model"):
        lines[row["cache"]].append((number(row["tokens"]), number(row["a token, ms"])))
    return lines


def draw(axes: Any, title: str, lines: Lines) -> None:
    kvx_colors, peer_colors = iter(KVX_COLORS), iter(PEER_COLORS)
    for name in sorted(lines, key=lambda name: -lines[name][-1][1]):
        is_kvx = name.startswith("kvx")
        color = next(kvx_colors if is_kvx else peer_colors)
        style = "o-" if is_kvx else "o--"
        axes.plot(*zip(*lines[name], strict=True), style, color=color, markersize=4, label=name)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlabel="tokens in the cache", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="upper left")


def draw_whole_models(page: Path) -> None:
    text = page.read_text("utf-8")
    figure = Figure((8.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, "SmolLM2-135M in llama.cpp, Q8_0 weights", llama_lines(text))
    draw(right, "The same in transformers, float32 weights", transformers_lines(text))
    left.set_ylabel("ms a token (lower is better)")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvx"}):
        figure.savefig(page.with_name("whole-model.svg"), metadata={"Date": None})
