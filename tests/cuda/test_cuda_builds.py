"""CUDA without a GPU: what nvcc makes of it, and the installed module on the emulator."""

import re
import subprocess
import sys
from pathlib import Path

import kvx
import pytest
from support import cuda_emulator
from support.native import on_x86_linux
from support.paths import ROOT
from support.programs import need_program, run

pytestmark = [pytest.mark.ci, on_x86_linux]
KERNELS = ROOT / "src" / "cuda" / "kernels"


@pytest.fixture(scope="module")
def emulated():
    cuda_emulator.build()
    return cuda_emulator.run_python


def test_the_conformance_tests_pass_on_the_emulator(emulated):
    done = emulated("-m", "pytest", "-q", "--device=cuda", "-n2")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 1200
    assert set(re.findall(r"SKIPPED .*: (.*)", done.stdout)) <= {"needs torch with a GPU"}


def test_a_c_host_runs_a_plan_in_its_own_stream(emulated, tmp_path):
    command = "cc", f"-I{kvx.get_include()}", ROOT / "tests/c/cuda_test.c", "-o", tmp_path / "host"
    run(*command, Path(kvx.get_cmake_dir(), "../../libkvx.a"), "-lstdc++", "-lm")
    assert run(tmp_path / "host", env={"LD_LIBRARY_PATH": str(cuda_emulator.FOLDER)}) == "ok\n"


def test_they_pass_on_a_gpu():
    if not any(device.startswith("cuda") for device in kvx.devices()):
        pytest.skip("needs an NVIDIA GPU")
    run(sys.executable, "-m", "pytest", "-q", "--device=cuda", cwd=ROOT)


CASE = """if True:
    import sys; sys.path.append("tests")
    from support.every_cuda_kernel import *
    edits(), tuned_kernels(), general_kernels()
"""


def waits():
    for path in sorted(KERNELS.glob("*.cuh")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(r" (__syncthreads\(|await_copies<)", line):
                yield f"{path.name}:{number}"


@pytest.mark.parametrize("place", ["nothing", *waits()])
def test_removing_any_barrier_or_wait_fails_the_case(emulated, place):
    done = emulated("-c", CASE, KVX_EMULATOR_SKIP=place)
    assert (done.returncode == 0) == (place == "nothing"), done.stderr


def test_the_host_cannot_read_the_emulators_device_memory(emulated):
    source = """if True:
        import sys; sys.path.append("tests")
        import ctypes, kvx, numpy
        from support import cuda_driver
        x = kvx.from_dlpack(numpy.ones(9)).to("cuda")
        print(start := cuda_driver.address(x), flush=True)
        ctypes.string_at(start, 1)
    """
    done = emulated("-c", source)
    assert done.stdout and done.returncode == -11


def test_nvcc_builds_every_kernel_with_no_spill(tmp_path):
    command = [need_program("nvcc", "cuda-nvcc"), "-cubin", "-std=c++20", "-O3", "-fmad=false"]
    command += ["-arch=sm_90", "-Xptxas=-v", f"-I{ROOT}/src", f"-I{ROOT}/src/cpp"]
    command += [KERNELS / "module.cu", "-o", tmp_path / "module"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    listed = re.findall(r"X\((\w+)\)", (KERNELS.parent / "gpu.h").read_text())
    assert sorted(re.findall(r"Compiling entry function '(\w+)'", said)) == sorted(listed)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", said)) == {"0"}


def test_the_decoding_loops_are_short():
    cuda_emulator.need_cuda_back_end()
    need_program("cuobjdump", "cuda-cuobjdump")
    table = run(sys.executable, ROOT / "benchmarks/gpu_instructions.py")
    counts = {name: int(n) for name, n in re.findall(r"\| (\w+) \| (\d+) \| 0 \|", table)}
    limits = {"float16": 600, "bfloat16": 600, "int8": 650, "fp8": 650, "kv4": 550}
    assert counts.keys() == limits.keys()
    assert all(100 < counts[name] <= limit for name, limit in limits.items()), counts


def test_the_module_has_images_up_to_blackwell_and_ptx_for_orin_and_links_no_cuda_library():
    cuda_emulator.need_cuda_back_end()
    module = Path(kvx._core.__file__).read_bytes()

    def number(at, size):
        return int.from_bytes(module[at : at + size], "little")

    at = module.index(bytes.fromhex("50ed55ba01001000")) + 16
    end, images = at + number(at - 8, 8), set()
    while at < end:
        images.add(({1: "PTX", 2: "code"}[number(at, 2)], number(at + 28, 4)))
        at += number(at + 4, 4) + number(at + 8, 8)
    assert images == {("code", 80), ("code", 90), ("code", 100), ("code", 120), ("PTX", 80)}
    assert "libcu" not in run(need_program("readelf", "binutils"), "-d", kvx._core.__file__)


def test_without_a_driver_the_package_says_so():
    if kvx.devices() != ["cpu"]:
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(kvx.DeviceError, match=r"no NVIDIA driver|built without CUDA"):
        kvx.Cache(1, 1, 8, device="cuda")
