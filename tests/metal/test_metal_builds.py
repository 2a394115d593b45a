"""The Metal back end without a Mac: on the emulator, and through the lint."""

import re
from pathlib import Path

import kvx
import pytest
from support import metal_emulator
from support.native import on_x86_linux
from support.paths import ROOT
from support.programs import run

pytestmark = [pytest.mark.ci, on_x86_linux]
SHADERS = ROOT / "src" / "metal" / "shaders"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.fixture(scope="module")
def emulated():
    return metal_emulator.build()


def test_the_conformance_tests_pass_on_the_emulator(emulated):
    done = metal_emulator.run_python(emulated, "-m", "pytest", "-q", "--device=metal", "-n2")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 1000 and "skipped" not in done.stdout


def test_a_c_host_shares_its_queue_and_reads_the_planes(emulated):
    assert run(emulated / "kvx_c_metal_tests") == "ok\n"


@pytest.mark.parametrize(
    "name",
    [
        "steady_decoding",
        "growth",
        "every_barrier_is_needed",
        "compiling_ahead",
        "listing_buffers",
        "refusals",
    ],
)
def test_a_c_host_takes_steps_in_its_own_command_buffers(emulated, name):
    assert run(emulated / "kvx_c_metal_commands_tests", name) == "ok\n"


def broken_case(folder, edit, tokens=600):
    """What the conformance check of both attention kernels says of an edited shader."""
    source = f"""if True:
        import sys; sys.path.append("tests")
        from support import caches, model
        cache, seq = caches.filled({tokens}, device="metal")
        for queries in 1, 37:
            model.check_attend(cache, seq, 0, model.normal(1, queries, 4, 32))
    """
    return metal_emulator.run_python(folder, "-c", source, edit=edit).stderr


def places(kernel, text):
    return [(f"kernel void {kernel}", text, "", i) for i in range(shader(kernel).count(text))]


def shader(name):
    return (SHADERS / f"{name}.metal").read_text()


def test_the_case_passes_as_shipped(emulated):
    assert broken_case(emulated, None) == ""


@pytest.mark.parametrize(
    "edit",
    [
        *places("decode", BARRIER),
        *places("prefill", BARRIER),
        # The emulator's lanes wait anyway at decode's shuffles, and at the loads before this one.
        *(edit for edit in places("prefill", SIMD_BARRIER) if edit[3] != 1),
    ],
    ids=lambda edit: f"{edit[0].split()[-1]}-{edit[1].partition('(')[0]}-{edit[3]}",
)
def test_removing_a_barrier_fails_the_case(emulated, edit):
    assert "Not equal to tolerance" in broken_case(emulated, edit)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("device const uchar* at =", "threadgroup const uchar* at =", "cannot initialize"),
        ("thread Softmax& state", "Softmax& state", "'Softmax&' has no address space"),
        ("reinterpret_cast<device float*>(at)", "(device float*)(at)", "C-style cast"),
        ("using namespace kvx;", "void decay(); void f() { decay(); }", "is ambiguous"),
        ("mem_flags::mem_threadgroup", "mem_flags::mem_none", "mem_none"),
        ("[[buffer(4)]]", "[[buffer(3)]]", "buffer 3 is taken"),
        ("[[thread_index_in_simdgroup]]", "[[thread_index_in_simd]]", "a uint cannot be"),
        ("const float norm", "const double norm", "poisoned"),
        ("x < -69.0f", "x < -69.0", "double-promotion"),
        ("using namespace kvx;", "constexpr int kOne = 1;", "program scope"),
        ("struct Warp {", "struct Warp : Int8 {", "no inheritance"),
        ("common_sums[KVX_ROWS * kValueQuads]", "common_sums[2048]", "over 32 KB"),
        ("if (!simd_any(seen))", "if (lane > 0 && !simd_any(seen))", "SIMD group diverge"),
    ],
)
def test_the_lint_and_the_emulator_refuse_what_metal_would(emulated, old, new, message):
    assert message in broken_case(emulated, ("kernel void decode", old, new, 0), tokens=40)


def test_a_gpu_that_disagrees_with_the_cpu_is_refused_at_first_use(emulated):
    edit = "_DIM 64", "* view.scale()", "* view.scale() * 1.1f", 0
    assert re.search(
        "DeviceError: .*emulator disagrees with the CPU on decode", broken_case(emulated, edit)
    )


def test_the_installed_package_has_no_emulator():
    assert b"emulator" not in Path(kvx._core.__file__).read_bytes() and kvx.devices() == ["cpu"]
    with pytest.raises(kvx.DeviceError, match="needs Apple silicon"):
        kvx.Cache(1, 1, 8, device="metal")
