"""scripts/check_includes.py, on small trees that each have one fault or none."""

import itertools
import runpy
import subprocess
import sys

import pytest
from support.paths import ROOT

SCRIPT = ROOT / "scripts" / "check_includes.py"
SHARED = ["cpp/include/kvx", "cpp/base", "cpp/formats", "cpp/backend"]
CORE = [*SHARED, "cpp/cache", "cpp/cache/paging", "cpp/persist", "cpp/ops"]
BACK_ENDS = ["cpp/cpu", "metal", "cuda", "vulkan"]
# For each folder of src, the others that it may include.
ALLOWED = {
    "cpp/include/kvx": [],
    "cpp/base": SHARED[:1],
    "cpp/formats": SHARED[:2],
    "cpp/backend": SHARED[:3],
    **dict.fromkeys(BACK_ENDS, SHARED),
    "cpp/cache": [*SHARED, "cpp/cache/paging"],
    "cpp/cache/paging": [*SHARED, "cpp/cache"],
    "cpp/persist": CORE[:-2],
    "cpp/ops": CORE[:-1],
    "cpp/capi": CORE,
    "cpp/bindings": CORE,
    "hosts": ["cpp/include/kvx"],
}


@pytest.fixture
def script():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture
def check(script, tmp_path, capsys):
    """Returns a function that adds one file to a sound tree, and returns the faults printed."""
    for folder in ALLOWED:
        (tmp_path / "src" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / folder / "own.h").touch()

    def check_with(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        status = script["main"](tmp_path)
        path.unlink()
        said = capsys.readouterr().out
        assert status == (1 if said else 0)
        return said

    return check_with


def usual_name(folder):
    return folder.removeprefix("cpp/").removeprefix("include/") + "/own.h"


@pytest.mark.parametrize("form", ["quoted", "angled", "relative"])
def test_a_folder_includes_only_what_it_may(check, form):
    for folder, other in itertools.product(ALLOWED, repeat=2):
        up_to_src = "../" * len(folder.split("/"))
        header = {
            "quoted": f'"{usual_name(other)}"',
            "angled": f"<{usual_name(other)}>",
            "relative": f'"{up_to_src}{other}/own.h"',
        }[form]
        said = check(f"src/{folder}/new.cpp", f"#include <vector>\n#include {header}\n")
        if other in (folder, *ALLOWED[folder]):
            assert said == ""
        else:
            assert said.startswith(f"src/{folder}/new.cpp:2: ") and "must not include" in said


@pytest.mark.parametrize("folder", ALLOWED)
def test_the_list_of_devices_includes_the_back_ends(check, folder):
    said = check("src/cpp/devices.cpp", f'#include "{usual_name(folder)}"')
    assert (said == "") == (folder in CORE + BACK_ENDS)


@pytest.mark.parametrize("name", ["a.h", "a.cu", "a.cuh", "a.metal", "a.mm", "deep/er/a.c"])
def test_every_kind_of_source_is_read(check, name):
    assert "must not include" in check(f"src/cuda/{name}", '#include "cpu/own.h"')


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('  #  include"cpu/own.h"  // why', "must not include"),
        ('#include "base/../cpu/own.h"', "must not include"),
        ("#include <cpp/cpu/own.h>", "must not include"),
        ('auto s = "/*";\n#include "cpu/own.h"\n/* */', "must not include"),
        ('#include "../../../tests/own.h"', "in no known part"),
        ('#include "nowhere.h"', "is not found"),
        ("#include HEADER", "cannot be checked"),
    ],
)
def test_an_odd_include_is_no_way_around(check, tmp_path, text, fault):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/own.h").touch()
    assert fault in check("src/cpp/cache/new.cpp", text)


def test_comments_are_not_code(check):
    text = '// #include "cpu/own.h"\n/* kDLCUDA\n#include "cpu/own.h"\n*/\n#include "ops/own.h"'
    (fault,) = check("src/cpp/cache/new.cpp", text).splitlines()
    assert fault.startswith("src/cpp/cache/new.cpp:5: ")


@pytest.mark.parametrize("name", ["src/cpp/core/a.cpp", "src/cpp/a.cpp", "src/a.h"])
def test_an_unknown_folder_is_refused(check, name):
    assert check(name, "").startswith(f"{name}: its folder is unknown")


@pytest.mark.parametrize(
    "text",
    [
        "if (type == kDLCUDA) return;",
        "case kDLMetal:",
        "return type == kDLCUDAManaged;",
        "#ifdef KVX_CUDA",
        "#elif defined(X) || \\\n    defined(KVX_METAL)",
    ],
)
def test_no_kind_of_device_is_named_above_the_back_ends(check, text):
    for folder in "backend", "cache", "cache/paging", "persist", "ops", "capi", "bindings":
        assert "is a device's kind" in check(f"src/cpp/{folder}/new.cpp", text)
    for name in "src/cpp/devices.cpp", "src/cuda/new.cpp", "src/cpp/base/new.cpp":
        assert check(name, text) == ""


def test_an_exception_covers_only_a_kind_and_only_while_it_is_needed(check, script):
    name = "src/cpp/capi/new.cpp"
    script["MAY_NAME_A_KIND"][name] = "a reason"
    assert check(name, "kDLCUDA") == ""
    assert "must not include" in check(name, 'kDLCUDA\n#include "cuda/own.h"')
    assert "Take it out" in check(name, "")


@pytest.mark.parametrize(
    ("module", "text", "is_allowed"),
    [
        ("_adapter/a.py", "import numpy, torchvision\nfrom .. import _core", True),
        ("_adapter/a.py", "import torch", False),
        ("_adapter/a.py", "def f():\n    import mlx.core as mx", False),
        ("_adapter/a.py", "from transformers import Cache", False),
        ("_adapter/a.py", "from .. import mlx_lm", False),
        ("_adapter/deep/__init__.py", "from ...transformers._cache import Cache", False),
        ("transformers/a.py", "import transformers\nfrom .._adapter import host", True),
        ("transformers/a.py", "import kvx.mlx_lm", False),
        ("mlx_lm/__init__.py", "from ..transformers import Cache", False),
    ],
)
def test_the_adapters_import_one_way(check, module, text, is_allowed):
    said = check(f"python/kvx/{module}", text)
    assert said == "" if is_allowed else "must not import" in said


def test_the_command_fails_where_it_finds_nothing_to_check(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "has no sources" in done.stdout
