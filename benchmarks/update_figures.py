"""Runs the benchmarks that docs/performance.md lists, and writes their output into that page.

The page names each command in a comment, `<!-- run: COMMAND -->`. What follows, up to
`<!-- end -->`, is replaced. In a command, TEXT stands for the text and SCRATCH for an empty folder.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import plots

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- run: (?P<command>[^\n]*) -->\n(?P<output>.*?)<!-- end -->", re.DOTALL)


def run(command: str, text: Path, scratch: str) -> str:
    """What one script, or the kvx command, prints."""
    program, *words = shlex.split(command)
    start = ["-m", "kvx"] if program == "kvx" else [f"benchmarks/{program}"]
    places = {"TEXT": str(text), "SCRATCH": scratch}
    arguments = [sys.executable, *start, *(places.get(word, word) for word in words)]
    done = subprocess.run(arguments, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.replace(scratch, "SCRATCH")


def write_block(command: str, output: str) -> None:
    """The page is read again for each block, so that it may be edited during a long run."""

    def replaced(block: re.Match[str]) -> str:
        if block["command"] != command:
            return block[0]
        return f"<!-- run: {command} -->\n\n    {command}\n\n{output.strip()}\n\n<!-- end -->"

    PAGE.write_text(BLOCK.sub(replaced, PAGE.read_text("utf-8")), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file of 31,000 tokens or more")
    parser.add_argument("--only", default="", help="a regular expression for the commands to run")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is no file")
    commands = [block["command"] for block in BLOCK.finditer(PAGE.read_text("utf-8"))]
    chosen = [command for command in commands if re.search(options.only, command)]
    if not chosen:
        parser.error(f"no command matches {options.only!r}")

    failed = []
    for command in chosen:
        start = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                parts = [run(x, options.text.resolve(), scratch) for x in command.split(" && ")]
            write_block(command, "".join(parts))
        except subprocess.CalledProcessError:
            failed.append(command)
        print(f"{time.monotonic() - start:5.0f} s  {command}", flush=True)
    plots.draw_whole_models(PAGE)
    if failed:
        sys.exit("These failed, so the page keeps their old figures:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
