"""Models the cycles that decoding takes on Arm cores: qemu traces a step, and llvm-mca times it.

It needs g++-aarch64-linux-gnu, qemu-user and llvm-22. The model has no caches and no memory, and
predicts every branch, so the figures are floors for the arithmetic, and no measurements.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import kvx
import native_build
from kvx._bench.case import allowed_error
from kvx._bench.formats import bits_per_value
from kvx._bench.tables import print_table
from native_build import BUILD, SOURCES, run

ROOT = Path(__file__).parent.parent
COMPILER = "aarch64-linux-gnu-g++"
CROSS = [
    f"-DCMAKE_CXX_COMPILER={COMPILER}",
    "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_BUILD_TYPE=Release",
]
# With SVE, the C library would choose loops that not all of the cores have.
NEWEST = "max,sve=off"
# Each core, and the CPU as which qemu has the features that kvx looks for in it.
CORES = {
    "cortex-a510": NEWEST,
    "cortex-a720": NEWEST,
    "cortex-x4": NEWEST,
    "neoverse-n1": "neoverse-n1",
    "neoverse-v1": NEWEST,
}
GGML_FORMATS = "float32", "float16", "bfloat16", "q8_0", "q4_0"
# Of what two traces have in common at an end, this many characters stay to fill the pipeline.
CONTEXT = 10_000


class Program(NamedTuple):
    name: str
    path: Path
    formats: list[str]
    lengths: tuple[int, int] = (64, 128)
    """Their difference leaves out what a step costs whatever its length."""


def include_folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is not installed. Run scripts/setup."
    return Path(spec.origin).parent / "include"


def build(source: Path, folder: Path, target: str, *options: str) -> None:
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *CROSS, *options)
    run("cmake", "--build", folder, "--target", target)


def link(folder: Path, *flags: object) -> Path:
    source = SOURCES / "traced_step.cpp"
    run(COMPILER, "-std=c++20", "-O2", "-static", "-w", source, "-o", folder / "step", *flags)
    return folder / "step"


def build_kvx(name: str, checkout: Path) -> Program:
    folder = BUILD / f"arm-{name}"
    dlpack = include_folder("tvm_ffi")
    headers = (
        f"-DKVX_DLPACK_INCLUDE_DIR={dlpack}",
        f"-DKVX_JSON_INCLUDE_DIR={include_folder('nlohmann_json')}",
    )
    build(checkout, folder, "kvx", "-DKVX_CUDA=OFF", "-DKVX_METAL=OFF", *headers)
    public = next(checkout.glob("src/**/kvx/options.h")).parent.parent
    known = (public / "kvx" / "options.h").read_text().lower()
    formats = [format for format in kvx._core.format_names() if f"k{format}" in known]
    return Program(name, link(folder, f"-I{public}", f"-I{dlpack}", folder / "libkvx.a"), formats)


def build_ggml() -> Program:
    """Its decoding uses no i8mm, so one build serves all the cores."""
    tree = native_build.llama_tree()
    folder = BUILD / "arm-ggml"
    options = [
        "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16",
        "-DGGML_NATIVE=OFF",
        "-DGGML_OPENMP=OFF",
    ]
    build(tree, folder, "ggml-cpu", "-DBUILD_SHARED_LIBS=OFF", *options, *native_build.LIBRARY_ONLY)
    libraries = [folder / "ggml" / "src" / f"libggml-{part}.a" for part in ("cpu", "base")]
    return Program(
        "ggml",
        link(folder, "-DWITH_GGML", f"-I{tree}/ggml/include", *libraries),
        [*GGML_FORMATS],
        lengths=(16, 32),
    )


@cache
def disassemble(program: Path) -> tuple[dict[int, str], int]:
    """Each address's instruction as llvm-mca takes it, and the address of the mark."""
    listing = subprocess.check_output(
        ["aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", program], text=True
    )
    instructions = {}
    for address, text in re.findall(r"^ +([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
        text = re.sub(r"[0-9a-f]+ <.*", "start", text)
        # Some models lack the atomic instructions, of which a step has as many at any length.
        text = re.sub(r"^(cas|swp|ldadd|ldset|ldclr).*", "nop", text)
        # llvm-mca would give a call 100 cycles, but the trace has what the call does.
        instructions[int(address, 16)] = re.sub(r"^bl(r?)\t", r"b\1\t", text)
    (mark,) = re.findall(r"^([0-9a-f]+) <trace_mark>:", listing, re.MULTILINE)
    return instructions, int(mark, 16)


def trace(program: Program, cpu: str) -> dict[tuple[str, int], str]:
    """For each format and length, the instructions of one step in the order in which they run."""
    instructions, mark = disassemble(program.path)
    cases = list(itertools.product(program.formats, program.lengths))
    command = [
        "qemu-aarch64",
        "-cpu",
        cpu,
        "-d",
        "in_asm,exec,nochain",
        "-D",
        "/dev/stdout",
        str(program.path),
    ]
    for format, tokens in cases:
        command += [format, str(tokens), str(max(allowed_error(bits_per_value(format)), 0.1))]
    # qemu lists the addresses of each block once, and then its first one whenever it runs.
    blocks: dict[int, list[int]] = {}
    block: list[int] = []
    steps: list[list[str]] = []
    marks = 0
    marked = f"/{mark:016x}/"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as qemu:
        for line in qemu.stdout or ():
            if not line.startswith("Trace"):
                if line.startswith("IN:"):
                    block = []
                elif line.startswith("0x"):
                    block.append(int(line.partition(":")[0], 16))
                    blocks[block[0]] = block
            elif marked in line:
                marks += 1
                if marks % 2:
                    steps.append([])
            elif marks % 2:
                steps[-1] += map(instructions.__getitem__, blocks[int(line.split("/")[1], 16)])
    if qemu.returncode != 0:
        raise RuntimeError(f"{program.name} failed under qemu.")
    return dict(zip(cases, map("\n".join, steps), strict=True))


def cycles(core: str, instructions: str) -> int:
    command = ["llvm-mca-22", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1"]
    command += ["-mattr=+i8mm,+fp16fml", "-all-views=false", "-summary-view"]
    source = f"start:\n{instructions}\n"
    report = subprocess.run(command, input=source, capture_output=True, text=True)
    found = re.search(r"Total Cycles: +(\d+)", report.stdout)
    if not found:
        raise RuntimeError(f"llvm-mca cannot model {core}: {report.stderr[:500]}")
    return int(found[1])


def without_common_ends(traces: list[str]) -> list[str]:
    """llvm-mca is slow, and these parts would cancel out."""
    for _ in "start", "end":
        common = os.path.commonprefix(traces)  # noqa: RUF071 (these are no paths)
        cut = common.rfind("\n", 0, max(len(common) - CONTEXT, 0)) + 1
        traces = [text[cut:][::-1] for text in traces]
    return traces


def rows_of(program: Program) -> list[list[str]]:
    # ggml does not choose its loops at run time, so one trace serves all the cores.
    cpus = {core: "neoverse-n1" if program.name == "ggml" else cpu for core, cpu in CORES.items()}
    traces = {cpu: trace(program, cpu) for cpu in set(cpus.values())}

    def cell(format: str, core: str) -> str:
        short, long = without_common_ends([traces[cpus[core]][format, n] for n in program.lengths])
        tokens = program.lengths[1] - program.lengths[0]
        return f"{(cycles(core, long) - cycles(core, short)) / tokens:.0f}"

    return [
        [format, program.name, *(cell(format, core) for core in CORES)]
        for format in program.formats
    ]


def main() -> None:
    names = kvx._core.format_names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=names, choices=names)
    parser.add_argument(
        "--released", type=Path, metavar="FOLDER", help="a checkout to compare with"
    )
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    programs = [build_kvx("kvx", ROOT)]
    if options.released:
        programs.append(build_kvx("released", options.released))
    if not options.no_peers:
        programs.append(build_ggml())
    for program in programs:
        program.formats[:] = [format for format in program.formats if format in options.formats]
    with ThreadPoolExecutor(kvx.get_num_threads()) as threads:
        rows = [row for found in threads.map(rows_of, programs) for row in found]
    rows.sort(key=lambda row: names.index(row[0]))
    title = "Modelled cycles a token, for one KV head of size 128 with 4 query heads"
    print_table(title, ["format", "", *CORES], rows)


if __name__ == "__main__":
    main()
