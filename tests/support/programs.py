"""Finds and runs other programs."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


def run(*command, **options):
    """Runs a command, which must succeed, and returns what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def run_python(source, *, prefix=(), timeout=120, cwd=None):
    """Runs a script in a fresh interpreter, which must end cleanly. Returns what it printed."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source)]
    return run(*command, timeout=timeout, cwd=cwd).strip()


def skip_outside_ci(reason):
    """Skips a test for lack of something that CI provides, so in CI the test fails instead."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need_program(name, package):
    """Returns a program's path. If pip does not install the program, mark the test `ci`."""
    beside_python = Path(sys.executable).parent
    path = shutil.which(name, path=f"{beside_python}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        skip_outside_ci(f"needs {name}, from the package {package}")
    return path
