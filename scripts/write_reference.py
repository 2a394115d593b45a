"""Writes docs/reference.md from the docstrings. With --check, it only says whether that is due."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import kvx

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = ["ops", "transformers", "mlx_lm", "jax", "llama_cpp", "cuda", "metal"]
INTRODUCTION = """# Reference

Every public name of the Python package, from its docstrings. `help(kvx.Sequence.attend)` shows the
same text, and [the Python API](api.md) is the overview. The examples assume `import kvx` and
`import numpy as np`.

`scripts/write_reference.py` writes this page, so edit the docstrings instead.
"""
# The compiled module's names are documented in its stub.
STUB = ast.parse(Path(kvx.__file__).with_name("_core.pyi").read_text("utf-8"))


def markdown(docstring: str) -> str:
    """A docstring whose sections are lists, and whose example is code."""
    text, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring) + "\n", flags=re.MULTILINE)
    parts = [text.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(f"```py\n{body}\n```")
        elif title == "Returns":
            parts.append(f"**Returns:** {body}")
        else:
            entries = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
            parts.append(f"**{title}:**\n\n" + entries.replace("\n    ", "\n  "))
    return "\n\n".join(parts)


def stub_node(path: str) -> Any:
    """The stub's definition of a name such as "Array.to", or None."""
    node: Any = STUB
    for name in path.split("."):
        node = next((x for x in getattr(node, "body", []) if getattr(x, "name", "") == name), None)
    return node


def parameters_of(thing: Any) -> str:
    is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    if not callable(thing) or is_record:
        return ""
    given = inspect.signature(thing).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return "" if inspect.isclass(thing) and not bare else str(inspect.Signature(bare))


def parameters_in_stub(node: Any) -> str:
    if isinstance(node, ast.ClassDef) or node.decorator_list:
        return ""
    names = [x.arg for x in node.args.posonlyargs + node.args.args if x.arg != "self"]
    return f"({', '.join(names)})"


def entries(name: str, thing: Any, level: int) -> Iterator[str]:
    """A function's entry, or those of a class and of its members."""
    path = name.removeprefix("kvx.")
    first = path.partition(".")[0]
    is_compiled = getattr(kvx, first) is getattr(kvx._core, first, None)
    node = stub_node(path) if is_compiled else None
    docstring = thing.__doc__ if node is None else ast.get_docstring(node)
    parameters = parameters_of(thing) if node is None else parameters_in_stub(node)
    yield f"{'#' * level} {name}"
    if parameters:
        yield "```py\n" + textwrap.fill(name + parameters, 100, subsequent_indent="    ") + "\n```"
    yield markdown(docstring or "")
    for own, member in vars(thing).items() if inspect.isclass(thing) else ():
        if not own.startswith("_") and (callable(member) or isinstance(member, property)):
            yield from entries(f"{name}.{own}", member, level + 1)


def section(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    if module is not kvx:
        yield markdown(module.__doc__ or "")
    for name in module.__all__:
        if not inspect.ismodule(thing := getattr(module, name)):
            yield from entries(f"{module.__name__}.{name}", thing, 3)


def reference() -> str:
    modules = [kvx, *(getattr(kvx, name) for name in MODULES)]
    contents = ", ".join(f"[{x.__name__}](#{x.__name__.replace('.', '')})" for x in modules)
    parts = [part for module in modules for part in section(module)]
    return "\n\n".join([INTRODUCTION.strip(), contents, *parts]) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] == []:
        PAGE.write_text(reference(), "utf-8")
    elif sys.argv[1:] != ["--check"]:
        sys.exit(__doc__)
    elif PAGE.read_text("utf-8") != reference():
        sys.exit(
            "docs/reference.md is out of date. Run: .venv/bin/python scripts/write_reference.py"
        )
