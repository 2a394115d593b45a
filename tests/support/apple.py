"""Compiles and links for Apple silicon, with zig's Clang and its copy of Apple's C headers."""

import importlib.util
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvx

from support import metal_emulator
from support.native import DLPACK, JSON, locked
from support.paths import ROOT
from support.programs import need_program, run

SDK = ROOT / "tests/support/emulators/metal/sdk"
METAL_CPP_HOST = ROOT / "tests/metal/metal_cpp_host.cpp"


def mlx_for_a_mac():
    """Returns the folder of MLX's Metal wheel, which also has Apple's metal-cpp headers."""
    folder = ROOT / "build" / "mlx-metal"
    with locked(folder):
        if not (folder / "mlx").exists():
            options = "--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64"
            run(
                sys.executable, "-m", "pip", "download", *options, "-d", folder, "mlx-metal==0.32.5"
            )
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
                wheel.extractall(folder, [x for x in wheel.namelist() if ".metallib" not in x])
    return folder / "mlx"


def _zig_folder():
    return Path(importlib.util.find_spec("ziglang").origin).parent


def compile_object(system, source, out, *options):
    """`system` is such as "macos.13.0"."""
    zig = _zig_folder()
    run(
        *(zig / "zig", "c++", "-target", f"aarch64-{system}", "-std=c++20", "-O0", "-g0"),
        *("-fno-sanitize=all", "-fblocks", "-Wall", "-Wextra", "-Werror", f"-isystem{SDK}"),
        *(f"-idirafter{zig}/lib/libc/include/any-darwin-any", *options, "-c", source, "-o", out),
    )
    return out


def compile_library(system, folder):
    """Compiles the library and its plug-ins into `folder`, and returns the library's objects."""
    emulated = metal_emulator.build()
    own = ROOT / "src", ROOT / "src/cpp", ROOT / "src/cpp/include", emulated / "generated"
    options = [
        *("-DKVX_METAL", "-Wno-missing-field-initializers", f'-DKVX_VERSION="{kvx.__version__}"'),
        *(f"-I{folder}" for folder in own),
        *(f"-isystem{folder}" for folder in (DLPACK, JSON)),
    ]
    # The folders that CMake compiles as one unit, and then the files that it compiles alone.
    sources = list((emulated / "CMakeFiles/kvx.dir/Unity").glob("*.cxx"))
    for pattern in "cpp/*.cpp", "cpp/persist/header.cpp", "cpp/cpu/isa/*.cpp", "metal/*.cpp":
        sources += (ROOT / "src").glob(pattern)
    own_count = len(sources)
    sources += emulated.glob("src/hosts/*/CMakeFiles/*/Unity/*.cxx")

    def compile_one(index):
        return compile_object(system, sources[index], folder / f"{index}.o", *options)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, range(len(sources))))[:own_count]


def compile_metal_cpp_host(system, out):
    metal_cpp = mlx_for_a_mac() / "include" / "metal_cpp"
    folders = f"-I{ROOT}/src", f"-I{ROOT}/src/cpp/include", f"-isystem{DLPACK}"
    return compile_object(system, METAL_CPP_HOST, out, *folders, f"-isystem{metal_cpp}")


def link(system, out, *inputs):
    """Makes a dylib. Without Apple's SDK, the system's symbols are left to the loader."""
    platform, version = system.split(".", 1)
    target = "-arch", "arm64", "-platform_version", platform, version, version
    linker = need_program("ld64.lld-19", "lld-19")
    run(linker, *target, "-dylib", "-undefined", "dynamic_lookup", "-o", out, *inputs)
    assert out.read_bytes().startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O, arm64
    return out


def symbols(paths, *options):
    """Returns the external symbols of Mach-O files, as C++ writes them."""
    nm = need_program("llvm-nm-19", "llvm-19")
    lines = run(nm, "--extern-only", "--just-symbol-name", "--demangle", *options, *paths)
    return {line for line in lines.splitlines() if line and not line.endswith(".o:")}


def check_links_beside_metal_cpp(system, folder, objects):
    host = compile_metal_cpp_host(system, folder / "host.o")
    assert len(symbols([host], "--defined-only")) > 1000
    program = link(system, folder / "program.dylib", host, *objects)
    missing = symbols([program], "--undefined-only")
    assert "_MTLCreateSystemDefaultDevice" in missing
    assert [name for name in missing if "kvx" in name] == []
