"""The library on CPUs that qemu emulates."""

import pytest
from support.native import build_for_arm, instruction_sets, on_x86_linux
from support.programs import need_program, run, run_python

pytestmark = [pytest.mark.ci, on_x86_linux]


def test_neon_under_qemu():
    qemu, programs = need_program("qemu-aarch64", "qemu-user"), build_for_arm()
    newest = ["neon-i8mm", "neon-fp16", "neon-dotprod"]
    for cpu, newer in ("cortex-a53", []), ("cortex-a76", ["neon-dotprod"]), ("max", newest):
        report = run(qemu, "-cpu", cpu, programs / "kvx_tests")
        assert instruction_sets(report) == [*newer, "neon", "portable"]
        assert run(qemu, "-cpu", cpu, programs / "kvx_c_tests").startswith("ok")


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
