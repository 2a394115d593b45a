"""Checks that dependencies point one way, in the C++ and between the Python adapters.

Usage: check_includes.py [CHECKOUT]. It prints each fault, and exits with 1 if there is any.
"""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer is a folder of src/cpp. It may include itself and the layers that are listed before it.
BELOW_BACK_ENDS = ["include", "base", "formats", "backend"]
ABOVE_BACK_ENDS = ["cache", "persist", "ops"]
LAYERS = BELOW_BACK_ENDS + ABOVE_BACK_ENDS
# These may include every layer, but not each other.
INTERFACES = ["capi", "bindings"]
# The back ends are this folder and every folder of src/ but cpp and hosts.
CPU_BACK_END = "src/cpp/cpu"
DEVICE_LIST = "src/cpp/devices.cpp"
HOSTS = "src/hosts"

# These folders reach a device through the contract in backend/, whatever its kind.
KIND_BLIND = ["backend", *ABOVE_BACK_ENDS, *INTERFACES]
DEVICE_KIND = re.compile(r"\b(kDLCUDA\w*|kDLMetal|KVX_CUDA|KVX_METAL)\b")
# The files in those folders that must name a kind, each by its path with the reason.
MAY_NAME_A_KIND = {
    "src/cpp/backend/current_stream.cpp": "The public API takes a CUDA stream and its index.",
}

SOURCE_SUFFIXES = {".h", ".hpp", ".inc", ".c", ".cc", ".cpp", ".m", ".mm", ".cu", ".cuh", ".metal"}
INCLUDE_ROOTS = ["src/cpp/include", "src/cpp", "src"]
# These headers are included in quotes, but the build supplies them.
SUPPLIED_HEADERS = {"metal_sources.h", "mlx_table.h", "dlpack/dlpack.h"}
INCLUDE = re.compile(r"""\s*#\s*(?:include|import)\b\s*(?:"(?P<quoted>.+?)"|<(?P<angled>.+?)>)?""")
LITERAL_OR_COMMENT = re.compile(
    r"""(?P<literal>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL
)

# For each Python package, the modules that it must not import, even inside a function.
FRAMEWORKS = ["torch", "transformers", "mlx", "mlx_lm", "jax"]
FORBIDDEN_IMPORTS = {
    "kvx._adapter": ["kvx.transformers", "kvx.mlx_lm", *FRAMEWORKS],
    "kvx.transformers": ["kvx.mlx_lm"],
    "kvx.mlx_lm": ["kvx.transformers"],
}


def part_of(path: Path, root: Path) -> str | None:
    """Returns the part that holds a file, such as src/cpp/cache or src/cuda, or None if unknown."""
    if not path.is_relative_to(root):
        return None
    names = path.relative_to(root).parts
    if "/".join(names) == DEVICE_LIST:
        return DEVICE_LIST
    if names[:2] == ("src", "cpp"):
        part = "/".join(names[:3])
        return part if part in [*in_cpp(LAYERS + INTERFACES), CPU_BACK_END] else None
    if names[0] == "src" and len(names) > 2:
        return "/".join(names[:2])
    return None


def in_cpp(folders: list[str]) -> list[str]:
    return [f"src/cpp/{folder}" for folder in folders]


def is_back_end(part: str) -> bool:
    return part == CPU_BACK_END or not (part.startswith("src/cpp/") or part == HOSTS)


def may_include(part: str, included: str) -> bool:
    """Says whether the files of one part may include those of another."""
    layers = in_cpp(LAYERS)
    if included == part:
        return True
    if part == HOSTS:
        return included == "src/cpp/include"
    if part == DEVICE_LIST:
        return included in layers or is_back_end(included)
    if is_back_end(part):
        return included in in_cpp(BELOW_BACK_ENDS)
    if part in in_cpp(INTERFACES):
        return included in layers
    return included in layers[: layers.index(part)]


def code_lines(path: Path) -> list[str]:
    """Returns a source file's lines without their comments."""

    def keep_code(found: re.Match[str]) -> str:
        return found["literal"] or "\n" * found[0].count("\n")

    return LITERAL_OR_COMMENT.sub(keep_code, path.read_text(encoding="utf-8")).split("\n")


def find_header(name: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        if (folder / name).is_file():
            return (folder / name).resolve()
    return None


def include_fault(include: re.Match[str], path: Path, part: str, root: Path) -> str | None:
    """Says what is wrong with an include in the file at `path`, which belongs to `part`."""
    name = include["quoted"] or include["angled"]
    if name is None:
        return "this include cannot be checked. Write out the header's name."
    folders = [root / folder for folder in INCLUDE_ROOTS]
    if include["quoted"]:
        folders.insert(0, path.parent)

    header = find_header(name, folders)
    if header is None:
        if include["angled"] or name in SUPPLIED_HEADERS:
            return None
        return f'"{name}" is not found. Write it from src/cpp or src, or in <> if it is not ours.'
    included = part_of(header, root)
    if included is None:
        return f"{name} is in no known part of src."
    if not may_include(part, included):
        return f"{part} must not include {name}, which is in {included}."
    return None


def source_faults(path: Path, root: Path) -> Iterator[str]:
    name = path.relative_to(root).as_posix()
    part = part_of(path, root)
    if part is None:
        yield f"{name}: its folder is unknown. Move it, or add the folder to {Path(__file__).name}."
        return
    is_kind_blind = part in in_cpp(KIND_BLIND) and name not in MAY_NAME_A_KIND
    for number, line in enumerate(code_lines(path), 1):
        include = INCLUDE.match(line)
        if include and (fault := include_fault(include, path, part, root)):
            yield f"{name}:{number}: {fault}"
        if is_kind_blind and (kind := DEVICE_KIND.search(line)):
            yield f"{name}:{number}: {kind[0]} is a device's kind. Ask the Device instead."


def unused_exceptions(root: Path) -> Iterator[str]:
    for name in MAY_NAME_A_KIND:
        path = root / name
        if path.exists() and not any(map(DEVICE_KIND.search, code_lines(path))):
            yield f"{name}: it names no device's kind. Take it out of MAY_NAME_A_KIND."


def imports_of(path: Path, package: str) -> Iterator[tuple[int, str]]:
    """Yields the line and the full name of all that a module in `package` imports."""
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield node.lineno, f"{module}.{alias.name}"


def python_faults(root: Path) -> Iterator[str]:
    sources = root / "python"
    for package, forbidden in FORBIDDEN_IMPORTS.items():
        for path in sorted(sources.joinpath(*package.split(".")).rglob("*.py")):
            own_package = ".".join(path.parent.relative_to(sources).parts)
            for number, name in imports_of(path, own_package):
                if any(f"{name}.".startswith(f"{module}.") for module in forbidden):
                    yield f"{path.relative_to(root)}:{number}: {package} must not import {name}."


def main(root: Path) -> int:
    sources = sorted(path for path in root.glob("src/**/*") if path.suffix in SOURCE_SUFFIXES)
    if not sources:
        print(f"{root} has no sources in src. Give the folder of a checkout.")
        return 1
    faults = [fault for path in sources for fault in source_faults(path, root)]
    faults += unused_exceptions(root)
    faults += python_faults(root)
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    sys.exit(main(checkout.resolve()))
