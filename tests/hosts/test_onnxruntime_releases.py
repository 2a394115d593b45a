"""Runs the library's tests on older releases of ONNX Runtime."""

import os
import sys

import pytest
from support.paths import ROOT, TESTS
from support.programs import run

pytestmark = pytest.mark.slow
# The oldest release that is served, and those on either side of the change in windows.
RELEASES = ["1.20.1", "1.23.2", "1.24.1"]
FILES = [TESTS / f"hosts/test_onnxruntime_{name}.py" for name in ("gqa", "attention", "library")]


@pytest.mark.parametrize("release", RELEASES)
def test_an_older_release(release):
    folder = ROOT / "build" / f"onnxruntime-{release}"
    if not folder.exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder
        run(*pip, f"onnxruntime=={release}")
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    probe = "import onnxruntime; print(onnxruntime.__version__)"
    assert run(sys.executable, "-c", probe, env=environment).strip() == release
    run(sys.executable, "-m", "pytest", "-q", "-n0", "-m", "not ci", *FILES, env=environment)
