"""Every public name outside the adapters is documented in full, and its examples run."""

import ast
import dataclasses
import doctest
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import kvx
import numpy as np
import pytest
from kvx._array.methods import ArrayMethods

STUB = ast.parse(Path(kvx.__file__).with_name("_core.pyi").read_text())
SECTIONS = "Args", "Attributes", "Returns", "Raises", "Example"
WITH_EXAMPLES = [
    "kvx.Batch",
    "kvx.Cache",
    "kvx.Cache.match",
    "kvx.Queue",
    "kvx.Sequence.attend",
    "kvx.Sparse",
    "kvx.ops.paged_attention",
]


class Documented(NamedTuple):
    name: str
    docstring: str
    arguments: Sequence[str] = ()
    attributes: Sequence[str] = ()
    has_result: bool = False


def from_stub(name, parent):
    """The compiled module's names are documented in its stub, which editors show."""
    own_name = name.rpartition(".")[2]
    node = next(x for x in parent.body if getattr(x, "name", None) == own_name)
    docstring = ast.get_docstring(node) or ""
    if isinstance(node, ast.ClassDef):
        fields = [x.target.id for x in node.body if isinstance(x, ast.AnnAssign)]
        yield Documented(name, docstring, attributes=fields)
        for own, member in vars(ArrayMethods if own_name == "Array" else object).items():
            if not own.startswith("_"):
                yield from from_python(f"{name}.{own}", member)
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                yield from from_stub(f"{name}.{member.name}", node)
    elif node.decorator_list:  # a property
        yield Documented(name, docstring)
    else:
        arguments = [x.arg for x in node.args.posonlyargs + node.args.args if x.arg != "self"]
        yield Documented(name, docstring, arguments, has_result=ast.unparse(node.returns) != "None")


def from_python(name, thing):
    docstring = inspect.cleandoc(thing.__doc__ or "")
    if isinstance(thing, property):
        yield Documented(name, docstring)
        return
    signature = inspect.signature(thing)
    arguments = [argument for argument in signature.parameters if argument != "self"]
    if not inspect.isclass(thing):
        has_result = signature.return_annotation != "None"
        yield Documented(name, docstring, arguments, has_result=has_result)
    elif dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        yield Documented(name, docstring, attributes=arguments)
    else:
        yield Documented(name, docstring, arguments)
        for member_name, member in vars(thing).items():
            if not member_name.startswith("_"):
                yield from from_python(f"{name}.{member_name}", member)


def public_things(module):
    for own_name in module.__all__:
        thing = getattr(module, own_name)
        name = f"{module.__name__}.{own_name}"
        if inspect.ismodule(thing):
            yield from public_things(thing)
        elif thing is getattr(kvx._core, own_name, None):
            yield from from_stub(name, STUB)
        else:
            yield from from_python(name, thing)


PUBLIC = {thing.name: thing for module in (kvx, kvx.jax) for thing in public_things(module)}


def section(docstring, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return found[1] if found else ""


def entries(docstring, title):
    """The names that a section describes. One entry may have several, as in `k, v: ...`."""
    heads = re.findall(r"^    (\w+(?:, \w+)*):", section(docstring, title), re.MULTILINE)
    return {name for head in heads for name in head.split(", ")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_sections(name):
    thing = PUBLIC[name]
    docstring = thing.docstring
    assert docstring.partition("\n")[0].endswith("."), "it must open with a one-line summary"
    assert set(re.findall(r"^(\w+):$", docstring, re.MULTILINE)) <= set(SECTIONS)

    described = entries(docstring, "Args")
    assert described <= set(thing.arguments)
    if "`Sequence.attend` describes the other options" in docstring:
        described |= entries(PUBLIC["kvx.Sequence.attend"].docstring, "Args")
    assert described >= set(thing.arguments)
    assert entries(docstring, "Attributes") == set(thing.attributes)
    assert bool(section(docstring, "Returns")) == thing.has_result
    if thing.arguments:
        assert entries(docstring, "Raises")


def test_the_main_names_have_examples():
    assert [name for name in WITH_EXAMPLES if ">>>" not in PUBLIC[name].docstring] == []


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].docstring])
def test_an_example_prints_what_it_says(name):
    names = {"kvx": kvx, "np": np}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].docstring, names, name, None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0
