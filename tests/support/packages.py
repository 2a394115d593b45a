"""Installs kvx outside the checkout, as a user would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.paths import ROOT
from support.programs import run

# The compiler's speed is tested elsewhere: these builds are about what the sources hold.
QUICK = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "SKBUILD_CMAKE_DEFINE": "KVX_CUDA=OFF"}


def tracked():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split()
    return {name for name in names if (ROOT / name).exists()}


def build_sdist(folder):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.iterdir())


def check_installation(source, folder):
    """Installs a wheel, an sdist or a URL in a new environment, and runs it with numpy alone."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python, command = folder / "venv/bin/python", folder / "venv/bin/kvx"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-cache-dir", source, env=os.environ | QUICK)
    assert re.findall(r"(\w+)==", run(*pip, "list", "--format=freeze")) == ["kvx", "numpy"]
    shutil.copytree(ROOT / "examples", folder / "examples")
    said = run(python, "examples/continuous_batching.py", cwd=folder)
    assert "9 requests, with the same answers" in said
    assert "All cases pass" in run(command, "check", "--device=cpu", cwd=folder)
    # The loader would complain of a plug-in that it cannot load.
    done = subprocess.run([command, "run", "--", "true"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.startswith("kvx was not used")
    check_plugins(next(folder.glob("venv/lib/*/site-packages")))


def check_plugins(site):
    """Runs real nodes of ggml and of ONNX Runtime against float64, on the installed plug-ins."""
    env = os.environ | {"PYTHONPATH": str(site)}
    source = "import kvx; print(kvx.get_plugin('ggml'), kvx.get_plugin('onnxruntime'), sep='\\n')"
    paths = run(sys.executable, "-c", source, env=env).splitlines()
    assert [Path(path).is_relative_to(site) for path in paths] == [True, True]
    tests = (
        "tests/hosts/test_ggml_nodes.py::test_a_node",
        "tests/hosts/test_onnxruntime_gqa.py::test_each_feature_in_each_kind_of_step",
        "tests/hosts/test_llama_cpp.py::test_ggmls_own_variable_loads_the_plugin",
    )
    run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, env=env, cwd=ROOT)
