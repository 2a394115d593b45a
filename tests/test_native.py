"""Builds the C++ tests with CMake alone, and runs them here and on emulated CPUs."""

import sys

import pytest
from helpers import need_program, run_python
from native import build, on_x86_linux, run


def instruction_sets(report):
    return report.splitlines()[0].split()[2:]


@pytest.fixture(scope="module")
def native():
    return build("native", "-DKVX_TEST_EMULATED_AVX512=ON")


def test_this_cpu_and_emulated_avx512(native):
    assert {"portable", "avx512-emulated"} <= set(instruction_sets(run(native / "kvx_tests")))


def test_failing_every_allocation_and_write(native):
    report = run(native / "kvx_failure_tests")
    assert "ok a_failed_allocation_changes_nothing" in report
    assert "ok a_failed_or_killed_save" in report or sys.platform != "linux"


@on_x86_linux
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizers):
    flags = f"-DCMAKE_CXX_FLAGS=-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    programs = build(sanitizers.partition(",")[0], "-DCMAKE_BUILD_TYPE=None", flags)
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    fixed_addresses = need_program("setarch", "util-linux"), "--addr-no-randomize"
    for program in "kvx_tests", "kvx_failure_tests":
        assert "ok " in run(*fixed_addresses, programs / program)


def test_the_cpp_example(native):
    assert run(native / "kvx_example") == "101 tokens, first output 0.50\n"


@on_x86_linux
def test_neon_under_qemu():
    compiler = need_program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    qemu = need_program("qemu-aarch64", "qemu-user")
    programs = build(
        "aarch64",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    for cpu in "cortex-a53", "cortex-a76":
        report = run(qemu, "-cpu", cpu, programs / "kvx_tests")
        assert instruction_sets(report) == ["neon", "portable"]


@on_x86_linux
def test_the_module_runs_on_a_cpu_without_avx():
    source = """
        import numpy as np, kvx
        x = np.ones((20, 2, 32), np.float32)
        for format in "float32", "float16", "bfloat16", "int8", "fp8", "q8_0", "q4_0":
            seq = kvx.Cache(1, 2, 32, format=format).sequence()
            assert np.allclose(seq.attend(0, x, k=x, v=x), 1, atol=0.01)
            assert np.allclose(seq.attend(0, x[:1]), 1, atol=0.01)
        print(*kvx._core.instruction_sets())
    """
    qemu = need_program("qemu-x86_64", "qemu-user")
    assert run_python(source, prefix=[qemu, "-cpu", "Nehalem"]) == "portable"
