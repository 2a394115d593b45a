"""Builds the C and C++ tests with CMake alone, and runs them here and on emulated CPUs."""

import sys

import kvx
import pytest
from support.native import build, build_for_arm, build_for_here, on_x86_linux, run
from support.programs import need_program, run_python


def instruction_sets(report):
    return report.splitlines()[0].split()[2:]


@pytest.fixture(scope="module")
def native():
    return build_for_here()


def test_this_cpu_and_emulated_avx512(native):
    assert {"portable", "avx512-emulated"} <= set(instruction_sets(run(native / "kvx_tests")))


def test_failing_every_allocation_and_write(native):
    report = run(native / "kvx_failure_tests")
    assert "ok a_failed_allocation_changes_nothing" in report
    assert "ok a_failed_or_killed_save" in report or sys.platform != "linux"


@on_x86_linux
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizers):
    flags = f"FLAGS=-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    options = "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_C_{flags}", f"-DCMAKE_CXX_{flags}"
    # TSan has a thread of its own that never rests, and the failure tests have none to race.
    names = ["kvx_tests"] + ["kvx_c_tests", "kvx_failure_tests"] * (sanitizers != "thread")
    programs = build(sanitizers.partition(",")[0], *options, target=" ".join(names))
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    fixed_addresses = need_program("setarch", "util-linux"), "--addr-no-randomize"
    for program in names:
        assert "ok" in run(*fixed_addresses, programs / program)


def test_the_c_abi(native):
    assert run(native / "kvx_c_tests") == f"ok, kvx {kvx.__version__}\n"


def test_the_cpp_example(native):
    assert run(native / "kvx_example") == "101 tokens, first output 0.50\n"


@on_x86_linux
def test_neon_under_qemu():
    qemu, programs = need_program("qemu-aarch64", "qemu-user"), build_for_arm()
    for cpu, newer in ("cortex-a53", []), ("cortex-a76", ["neon-dotprod"]):
        report = run(qemu, "-cpu", cpu, programs / "kvx_tests")
        assert instruction_sets(report) == [*newer, "neon", "portable"]
        assert run(qemu, "-cpu", cpu, programs / "kvx_c_tests").startswith("ok")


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
