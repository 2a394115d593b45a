"""_core.pyi declares what the compiled module has.

The stub is written by hand, because most bindings take plain objects and the stub says what those
must be. It is compared with the one that nanobind generates: names, and how each call is made.
"""

import ast
import subprocess
import sys
from pathlib import Path

import kvx
import pytest

STUB = Path(kvx.__file__).with_name("_core.pyi").read_text()


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """The module is loaded without its package, which would rename some of its classes."""
    folder = tmp_path_factory.mktemp("stub")
    module = Path(kvx._core.__file__)
    (folder / module.name).symlink_to(module)
    command = ["-m", "nanobind.stubgen", "--module", "_core", "--output-file", "generated.pyi"]
    subprocess.run([sys.executable, *command, "--include-private"], cwd=folder, check=True)
    return declarations((folder / "generated.pyi").read_text())


def fold_attend_keywords(arguments):
    """The stub writes `**options` or `*options` for attend's options, from `causal` on."""
    names = [argument.arg for argument in arguments.args]
    if "causal" in names:
        count = len(names) - names.index("causal")
        del arguments.args[-count:], arguments.defaults[-count:]
        arguments.vararg = ast.arg("options")
    names = [argument.arg for argument in arguments.kwonlyargs]
    if "causal" in names:
        first = names.index("causal")
        del arguments.kwonlyargs[first:], arguments.kw_defaults[first:]
        arguments.kwarg = ast.arg("options")


def call_form(function):
    """Such as `(_, _, /, copy=...)`. A caller cannot see the names before the slash."""
    arguments = function.args
    fold_attend_keywords(arguments)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments.posonlyargs = [ast.arg("_") for x in arguments.posonlyargs if x.arg != "self"]
    arguments.args = [x for x in arguments.args if x.arg != "self"]
    arguments.defaults = [ast.Constant(...) for _ in arguments.defaults]
    arguments.kw_defaults = [x and ast.Constant(...) for x in arguments.kw_defaults]
    return f"({ast.unparse(arguments)})"


def members(body):
    for node in body:
        if isinstance(node, ast.AnnAssign):
            yield node.target.id
        elif isinstance(node, ast.FunctionDef):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            yield node.name if is_property else node.name + call_form(node)


def declarations(stub):
    """One line for each variable, function, overload and class. Private bases are folded in."""
    body = ast.parse(stub).body
    found = set(members(body))
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    private = {name: list(members(x.body)) for name, x in classes.items() if name.startswith("_")}
    for name in classes.keys() - private.keys():
        bases = [ast.unparse(base) for base in classes[name].bases]
        inherited = [member for base in bases for member in private.get(base, [])]
        found.add(f"class {name}({', '.join(base for base in bases if base[0] != '_')})")
        found.update(f"{name}.{member}" for member in [*members(classes[name].body), *inherited])
    return {line for line in found if not line.endswith(".__repr__()")}


def test_the_stub_matches_the_module(generated):
    written = declarations(STUB)
    assert generated - written == set(), "the module has these, so add them to _core.pyi"
    assert written - generated == set(), "the module lacks these, so remove them from _core.pyi"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("def instruction_set() -> str: ...", ""),
        ("version: str", "version: str\ndef extra() -> None: ..."),
        ("def fork(self)", "def forks(self)"),
        ("def truncate(self, length: int, /)", "def truncate(self)"),
        ("def truncate(self, length: int, /)", "def truncate(self, length: int, more: int, /)"),
        ("def truncate(self, length: int, /)", "def truncate(self, length: int)"),
        ("def to(self, device: str)", "def to(self, place: str)"),
        ("SnapshotError(OSError)", "SnapshotError(ValueError)"),
    ],
)
def test_a_mistake_in_the_stub_shows(right, wrong):
    assert right in STUB
    assert declarations(STUB.replace(right, wrong)) != declarations(STUB)
