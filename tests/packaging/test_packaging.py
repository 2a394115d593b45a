"""What the wheel and the sdist hold, and the wheel installed outside the checkout."""

import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.native import build_project
from support.packages import build_sdist, check_installation, tracked
from support.paths import ROOT
from support.programs import need_program, run, run_python

pytestmark = pytest.mark.ci


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Builds the optimized wheel in scripts/setup's folder, which has its objects already."""
    folder = tmp_path_factory.mktemp("wheel")
    reuse_objects = "--no-isolation", "--config-setting=build-dir=build/editable"
    run(sys.executable, "-m", "build", "--wheel", *reuse_objects, "--outdir", folder, ROOT)
    return next(folder.iterdir())


def test_the_wheel_holds_what_it_needs_and_no_more(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {re.sub("^python/|^src/cpp/(?=include)", "", name) for name in tracked()}
    expected = {name for name in sources if name.startswith("kvx/")}
    expected |= {f"kvx/{name}" for name in sources if name.startswith("include/")}
    executorch = {name for name in sources if name.startswith("src/hosts/executorch/")}
    expected |= {name.replace("src/hosts", "kvx/lib/cmake/kvx") for name in executorch}
    expected |= {"kvx/lib/mlx/primitive.cpp", "kvx/lib/mlx/mlx_table.h"}
    libraries = "libkvx.a", "libkvx_ggml_static.a", "libkvx_ggml.so", "libkvx_onnxruntime.so"
    expected |= {f"kvx/lib/{name}" for name in libraries}
    built = r"kvx/(_core\..*\.so|include/kvx/dlpack/dlpack\.h|lib/cmake/kvx/kvx[^/]*\.cmake)"
    assert {name for name in names if not re.fullmatch(f"{built}|.*/", name)} == expected


def test_the_sdist_holds_what_it_needs_and_no_more(tmp_path):
    with tarfile.open(build_sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names - tracked() == {"PKG-INFO"}
    assert {name.partition("/")[0] for name in names if "/" in name} == {
        *("cmake", "docs", "python", "src")
    }


def test_the_wheel_installs_and_runs_with_numpy_alone(wheel, tmp_path):
    check_installation(wheel, tmp_path)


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
