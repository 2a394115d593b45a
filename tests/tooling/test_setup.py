"""What scripts/setup gives, and when it acts."""

import shutil
import subprocess
from pathlib import Path

import kvx
import pytest
from support.native import build_project
from support.paths import ROOT
from support.programs import run

# Stands in for Python, pip and CMake. It logs its step, and fails if a file names that step.
STAND_IN = """#!/usr/bin/env bash
case "$*" in
  *'pip install'*--constraint*) step=pip; rm -rf .venv/lib/*/site-packages/kvx ;;
  -S*) step=configure; mkdir -p build/editable; touch build/editable/CMakeCache.txt ;;
  --build*) step=build; sleep 0.03 ;; # File times have steps of up to 10 ms.
  --install*) exec touch python/kvx/_core.abi.so ;;
  *sysconfig*) exec echo .venv ;;
  *) exit ;;
esac
echo $step >>steps
[ ! -e fail-$step ]
"""


@pytest.fixture
def checkout(tmp_path):
    """Returns an outline of a checkout with the real script, whose programs are stand-ins."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in "cmake", "src", "python/kvx", ".venv/bin":
        (tmp_path / folder).mkdir(parents=True)
    for name in "CMakeLists.txt", "src/a.cpp":
        (tmp_path / name).touch()
    for name in "python", "pip", "cmake", "ninja":
        (tmp_path / ".venv/bin" / name).write_text(STAND_IN)
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    return tmp_path


def steps(checkout, command="scripts/setup", status=0):
    """Runs a command, and returns the steps that scripts/setup took."""
    (checkout / "steps").write_text("")
    command = f"unset CMAKE_ARGS; {command}"
    done = subprocess.run(command, shell=True, cwd=checkout, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    return (checkout / "steps").read_text().split()


EVERY_STEP = ["pip", "configure", "build"]
WHEEL = ".venv/lib/python3/site-packages/kvx"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("true", []),
        ("touch python/kvx/new.py pyproject.toml", []),
        ("touch src/a.cpp", ["build"]),
        ("mv src/a.cpp src/b.cpp", ["build"]),
        ("rm src/a.cpp", ["build"]),
        ("rm python/kvx/*.so", ["build"]),
        ("rm -r build", ["configure", "build"]),
        ("export CMAKE_ARGS=-DKVX_CUDA=ON", ["configure", "build"]),
        ("echo >>pyproject.toml", EVERY_STEP),
        ("echo >>scripts/constraints.txt", EVERY_STEP),
        (f"mkdir -p {WHEEL}; touch {WHEEL}/__init__.py", EVERY_STEP),
    ],
)
def test_setup_does_only_what_a_change_calls_for(checkout, change, expected):
    assert steps(checkout) == EVERY_STEP
    assert steps(checkout, f"{change}; scripts/setup") == expected
    assert steps(checkout) == []


@pytest.mark.parametrize("failing", range(3), ids=EVERY_STEP)
def test_setup_goes_on_from_a_step_that_failed(checkout, failing):
    (flag := checkout / f"fail-{EVERY_STEP[failing]}").touch()
    assert steps(checkout, status=1) == EVERY_STEP[: failing + 1]
    flag.unlink()
    assert steps(checkout) == EVERY_STEP[failing:]


def test_setup_installs_each_extra_once_and_refuses_an_unknown_one(checkout):
    assert steps(checkout, "scripts/setup tests", status=2) == []
    assert steps(checkout, "scripts/setup --no-build lint") == ["pip"]
    assert steps(checkout, "scripts/setup lint") == ["configure", "build"]
    assert steps(checkout, "scripts/setup lint,bench") == EVERY_STEP


def test_setup_builds_with_what_a_wheel_is_built_with():
    tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    assert set(wanted) <= set((ROOT / "scripts/build-requirements.txt").read_text().splitlines())


def test_an_extension_finds_the_installed_library(tmp_path):
    assert (Path(kvx.get_include()) / "kvx/kvx.h").exists()
    build_project(ROOT / "examples/gpt2", tmp_path, f"-Dkvx_DIR={kvx.get_cmake_dir()}")
    with pytest.raises(AssertionError, match="usage: gpt2"):
        run(tmp_path / "gpt2")
