"""Counts the instructions of CUDA's decoding loops in the installed module. It needs no GPU.

A loop's count is that of the shortest way round it that fetches a tile and does all its products.
That is the way of a tile with no mask and no window's edge. It needs cuobjdump and nvdisasm.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import kvx
from kvx._bench.tables import print_table

DIM = 128
FORMATS = ["float16", "bfloat16", "int8", "fp8", "kv4"]
_LINE = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@!?U?P\d\s+)?(\S+?)(?:\s+(.*?))?\s*;", re.MULTILINE)


@dataclass(frozen=True)
class Instruction:
    address: int
    is_conditional: bool
    name: str
    operands: str

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def target(self) -> int | None:
        """Where a branch goes."""
        return int(self.operands.rpartition("0x")[2], 16) if self.opcode == "BRA" else None


def fat_binary() -> bytes:
    """The kernels of all architectures, as nvcc made them."""
    module = Path(kvx._core.__file__).read_bytes()
    start = module.index(bytes.fromhex("50ed55ba01001000"))
    return module[start : start + 16 + int.from_bytes(module[start + 8 : start + 16], "little")]


def disassemble(architecture: str) -> list[Instruction]:
    with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
        file.write(fat_binary())
        file.flush()
        command = ["cuobjdump", "-sass", "-arch", architecture, "-fun", f"decode_{DIM}", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # A branch may also have a predicate among its operands.
    return [
        Instruction(int(address, 16), bool(guard) or "," in operands, name, operands)
        for address, guard, name, operands in _LINE.findall(text)
    ]


def loops(code: list[Instruction]) -> Iterator[list[Instruction]]:
    """Those that both fetch and multiply."""
    places = {instruction.address: place for place, instruction in enumerate(code)}
    for end, last in enumerate(code):
        if last.target is not None and last.target < last.address:
            body = code[places[last.target] : end + 1]
            if {"LDGSTS", "HMMA"} <= {instruction.opcode for instruction in body}:
                yield body


def usual_way(body: list[Instruction]) -> list[Instruction]:
    """Of the ways with the most copies and products, the shortest."""

    def merit(way: list[Instruction]) -> tuple[int, int]:
        return sum(x.opcode in ("LDGSTS", "HMMA") for x in way), -len(way)

    best: dict[int, list[Instruction]] = {body[0].address: []}
    for instruction, following in itertools.pairwise(body):
        if instruction.address not in best:
            continue
        way = [*best[instruction.address], instruction]
        targets = [instruction.target] if instruction.target is not None else []
        if not targets or instruction.is_conditional:
            targets.append(following.address)
        for target in targets:
            if target > instruction.address:
                best[target] = max(best.get(target, way), way, key=merit)
    return [*best[body[-1].address], body[-1]]


def format_of(way: list[Instruction]) -> str:
    """The loops have no names, but each has its own way of making operands."""
    names = Counter(x.name for x in way)
    if any(name.startswith("HMMA") and "BF16" in name for name in names):
        return "bfloat16"
    if not any(name.startswith("LDSM") for name in names):
        return "kv4"
    if any("E4M3" in name for name in names):
        return "fp8"
    copies_scales = any(name.startswith("LDGSTS") and "128" not in name for name in names)
    return "int8" if copies_scales else "float16"


def count(architecture: str = "sm_90") -> dict[str, tuple[float, int]]:
    """For each format, a warp's instructions for 16 tokens, and those of its loop that spill."""
    counts = {}
    for body in loops(disassemble(architecture)):
        way = usual_way(body)
        format = format_of(way)
        tokens = 16 if "float" in format else 32
        counts[format] = len(way) * 16 / tokens, sum(x.opcode in ("LDL", "STL") for x in body)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="sm_90", choices=["sm_90", "sm_100", "sm_120"])
    architecture = parser.parse_args().architecture
    counts = count(architecture)
    rows = [[name, f"{counts[name][0]:.0f}", counts[name][1]] for name in FORMATS]
    title = f"One warp and 16 tokens of decoding, at head size {DIM}, for {architecture}"
    print_table(title, ["format", "instructions", "spills"], rows)


if __name__ == "__main__":
    main()
