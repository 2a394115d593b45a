"""The wheel, the sdist and a git URL, installed outside the checkout."""

import os
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.native import build_project
from support.paths import ROOT
from support.programs import need_program, run, run_python

pytestmark = pytest.mark.ci

# The compiler's speed is tested elsewhere: these builds are about what the sources hold.
QUICK = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "SKBUILD_CMAKE_DEFINE": "KVX_CUDA=OFF"}


def tracked():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split()
    return {name for name in names if (ROOT / name).exists()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Builds the optimized wheel in scripts/setup's folder, which has its objects already."""
    folder = tmp_path_factory.mktemp("wheel")
    reuse_objects = "--no-isolation", "--config-setting=build-dir=build/editable"
    run(sys.executable, "-m", "build", "--wheel", *reuse_objects, "--outdir", folder, ROOT)
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.iterdir())


@pytest.fixture
def git_url(tmp_path):
    for name in tracked():
        (copy := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    git = "git", "-C", tmp_path / "repository", "-c", "user.name=test", "-c", "user.email="
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *command)
    return f"git+{(tmp_path / 'repository').as_uri()}"


def test_the_wheel_holds_what_it_needs_and_no_more(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {re.sub("^python/|^src/cpp/(?=include)", "", name) for name in tracked()}
    expected = {name for name in sources if name.startswith("kvx/")}
    expected |= {f"kvx/{name}" for name in sources if name.startswith("include/")}
    built = (
        r"kvx/(_core\..*\.so|include/kvx/dlpack/dlpack\.h|lib/libkvx\.a|lib/cmake/kvx/.*\.cmake)"
    )
    assert {name for name in names if not re.fullmatch(f"{built}|.*/", name)} == expected


def test_the_sdist_holds_what_it_needs_and_no_more(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names - tracked() == {"PKG-INFO"}
    assert {name.partition("/")[0] for name in names if "/" in name} == {
        *("cmake", "docs", "python", "src")
    }


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_it_installs_and_runs_with_numpy_alone(source, request, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-cache-dir", request.getfixturevalue(source), env=os.environ | QUICK)
    assert re.findall(r"(\w+)==", run(*pip, "list", "--format=freeze")) == ["kvx", "numpy"]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    said = run(python, "examples/continuous_batching.py", cwd=tmp_path)
    assert "9 requests, with the same answers" in said
    assert "All cases pass" in run(tmp_path / "venv/bin/kvx", "check", "--device=cpu", cwd=tmp_path)


def test_an_extension_finds_the_library_in_the_wheel(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    source = "import kvx; print(kvx.get_include(), kvx.get_cmake_dir(), sep='\\n')"
    include, cmake_dir = map(Path, run_python(source, cwd=tmp_path / "site").splitlines())
    assert include.is_relative_to(tmp_path) and cmake_dir.is_relative_to(tmp_path)
    assert (include / "kvx/kvx.h").exists()
    program = build_project(ROOT / "examples/gpt2", tmp_path / "build", f"-Dkvx_DIR={cmake_dir}")
    with pytest.raises(AssertionError, match="usage: gpt2"):
        run(program / "gpt2")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="cibuildwheel needs Python 3.11")
@pytest.mark.parametrize(
    ("system", "platforms"),
    [("linux", {"manylinux_x86_64", "manylinux_aarch64"}), ("macos", {"macosx_arm64"})],
)
def test_cibuildwheel_accepts_the_configuration(system, platforms):
    program = need_program("cibuildwheel", "cibuildwheel")
    builds = run(program, "--print-build-identifiers", "--platform", system, cwd=ROOT).split()
    assert {name.partition("-")[2] for name in builds} == platforms
    assert any(name.startswith("cp310-") for name in builds)
