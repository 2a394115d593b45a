"""The public surface is public_names.txt. A line there may be added to, but never removed."""

import dataclasses
import inspect
import re

import kvx
from kvx._cli import build_parser
from support.paths import ROOT


def python_names(name, thing):
    if inspect.ismodule(thing):
        for own in thing.__all__:
            yield from python_names(f"{name}.{own}", getattr(thing, own))
        return
    yield name + parameters(thing)
    if not inspect.isclass(thing):
        return
    fields = [x.name for x in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for own in sorted({*vars(thing), *fields}):
        if not own.startswith("_"):
            yield f"{name}.{own}{parameters(getattr(thing, own, None))}"


def parameters(thing):
    try:
        found = list(inspect.signature(thing).parameters.values())
    except (TypeError, ValueError):
        return ""
    bare = [x.replace(annotation=x.empty, default=x.empty) for x in found if x.name != "self"]
    return "" if "nanobind" in str(type(thing)) else str(inspect.Signature(bare))


def c_names(headers=("kvx.h",)):
    header = "".join(next(ROOT.glob(f"src/**/include/kvx/{x}")).read_text() for x in headers)
    header = header.replace('__attribute__((visibility("default")))', "KVX_API")
    header = re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL))
    for result, name, arguments in re.findall(r"KVX_API ([^;(]*) (kvx_\w+)(\(.*?\));", header):
        yield f"{name}{arguments} -> {result}"
    yield from re.findall(r"(?<=typedef )struct kvx_\w+ \{.*?\}|enum \{.*?\}", header)


def command_names(name="kvx", parser=None):
    for action in (parser or build_parser())._actions[1:]:
        if isinstance(action.choices, dict):
            for own, command in action.choices.items():
                yield from command_names(f"{name} {own}", command)
        elif parser is not None:
            yield f"{name} {' '.join(action.option_strings) or action.dest}"


def test_the_public_surface_is_the_listed_one():
    found = [*python_names("kvx", kvx), *command_names()]
    found += c_names(["kvx.h", "ggml_plugin.h", "executorch.h"])
    for name in "jax", "llama_cpp", "mlx_lm", "torch", "transformers":
        found += python_names(f"kvx.{name}", getattr(kvx, name))
    listed = (ROOT / "tests/public_names.txt").read_text().splitlines()
    assert set(listed) - set(found) == set(), "these were public, and must stay"
    assert set(found) - set(listed) == set(), "list these, or make them private"


def test_the_c_tests_call_every_function():
    tests = "".join(path.read_text() for path in (ROOT / "tests/c").glob("*.[ch]"))
    functions = [name.partition("(")[0] for name in c_names() if name.startswith("kvx_")]
    assert len(functions) > 60 and [name for name in functions if f"{name}(" not in tests] == []
