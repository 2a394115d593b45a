"""The target kvx::executorch, in the ways that a project can get and link it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import executorch_build, native
from support.attention import attention
from support.executorch_process import Process
from support.paths import ROOT
from support.programs import need_program, run
from support.tolerances import tolerance

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

DIM = 16
DIM_BEYOND_KVX = 2056
HEADER = "cmake_minimum_required(VERSION 3.28)\nproject(app CXX)\n"


def layer_inputs(dim):
    """Returns the inputs that layer.cpp makes."""

    def sines(tokens, first):
        return np.sin(first + np.arange(tokens * dim)).astype(np.float32).reshape(1, tokens, 1, dim)

    return sines(2, 0), sines(8, 1), sines(8, 2), np.array([3])


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    paths = {dim: folder / f"{dim}.pte" for dim in (DIM, DIM_BEYOND_KVX)}
    with Process(threads=1) as process:
        for dim, path in paths.items():
            process.call("executorch_models.export_layer", path, *layer_inputs(dim))
    return paths


def assert_runs_the_layer(program, layers):
    """The program has no stock kernel, so only kvx's can have given its output."""
    out = np.array(run(program, layers[DIM], DIM).split(), float)
    q, keys, values, _ = layer_inputs(DIM)
    wanted, _ = attention(q[0], keys[0, :5], values[0, :5])
    np.testing.assert_allclose(out, wanted.ravel(), rtol=0, atol=tolerance("float32"))


def build_app(folder, text):
    """Builds the program from a CMakeLists.txt that calls its source main.cpp."""
    sources = [executorch_build.PROJECT / name for name in ("program.cpp", "layer.cpp")]
    (folder / "main.cpp").write_text("".join(source.read_text() for source in sources))
    (folder / "CMakeLists.txt").write_text(text)
    options = executorch_build.package_options()
    return native.build_project(folder, folder / "build", *options) / "app"


def test_the_registration_survives_static_libraries(layers):
    assert_runs_the_layer(executorch_build.build("program") / "program", layers)


def test_a_call_that_no_kernel_serves_is_named(layers):
    program = executorch_build.build("program") / "program"
    command = [program, layers[DIM_BEYOND_KVX], str(DIM_BEYOND_KVX)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(rf"link ExecuTorch's custom_ops.*{DIM_BEYOND_KVX}.*2048\.\n", done.stderr)


def test_the_project_in_the_docs(layers, tmp_path):
    page = (ROOT / "docs" / "executorch.md").read_text()
    text = re.search(r"```cmake\n(.*?)```", page, re.DOTALL)[1]
    assert_runs_the_layer(build_app(tmp_path, text), layers)


def test_a_runtime_without_threads_or_exceptions(layers, tmp_path):
    """The wheel's library stands in for that of a build from source, under that build's name."""
    wheel = executorch_build.PACKAGES / "executorch"
    text = f"""
        add_compile_options(-fno-exceptions -fno-rtti)
        add_library(executorch_core INTERFACE)
        target_link_libraries(executorch_core INTERFACE {wheel}/lib/libexecutorch.so)
        target_compile_definitions(executorch_core INTERFACE C10_USING_CUSTOM_GENERATED_MACROS)
        target_include_directories(executorch_core INTERFACE
          {wheel}/include {wheel}/include/executorch/runtime/core/portable_type/c10)
        find_package(kvx REQUIRED COMPONENTS executorch)
        find_package(kvx REQUIRED)
        add_executable(app main.cpp)
        target_link_libraries(app PRIVATE executorch_core kvx::executorch)
    """
    assert_runs_the_layer(build_app(tmp_path, HEADER + text), layers)


def test_finding_kvx_before_executorch_is_explained(tmp_path):
    with pytest.raises(AssertionError, match=r"Find\s+or\s+add\s+ExecuTorch\s+before\s+kvx"):
        build_app(tmp_path, HEADER + "find_package(kvx REQUIRED COMPONENTS executorch)")


def test_kvx_as_a_subdirectory(tmp_path):
    """This compiles the kernel, and reads the link command instead of building all of kvx."""
    folder = native.build_project(
        executorch_build.PROJECT,
        tmp_path,
        f"-Dexecutorch_DIR={executorch_build.install()}",
        f"-DKVX_CHECKOUT={ROOT}",
        f"-DKVX_DLPACK_INCLUDE_DIR={native.DLPACK}",
        f"-DKVX_JSON_INCLUDE_DIR={native.JSON}",
        "-DKVX_CUDA=OFF",
        "-DCMAKE_OPTIMIZE_DEPENDENCIES=ON",
        target="kvx_executorch",
    )
    ninja = need_program("ninja", "ninja-build")
    link = run(ninja, "-C", folder, "-t", "commands", "-s", "program")
    assert re.search(
        r"--undefined=kvx_executorch_served_nodes.*libkvx_executorch\.a.*libkvx\.a", link
    )
