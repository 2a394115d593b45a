"""Finds and runs other programs."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


def run_python(source, *, prefix=(), timeout=120, cwd=None):
    """Runs a script in a fresh interpreter, which must end cleanly. Returns what it printed."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def need_program(name, package):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        # CI installs every program, so there a missing one is a failure.
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {name}, from the package {package}")
    return path
