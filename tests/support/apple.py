"""Compiles the library for Apple silicon, with zig's Clang and its copy of Apple's C headers."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvx

from support import metal_emulator
from support.native import DLPACK, JSON
from support.paths import ROOT
from support.programs import run

SDK = ROOT / "tests/support/emulators/metal/sdk"


def check_compiles_for(system, folder):
    """`system` is such as "macos.13.0". The objects go to `folder`."""
    emulated, metal_cpp = metal_emulator.build(), metal_emulator.fetch_metal_cpp()
    zig = Path(importlib.util.find_spec("ziglang").origin).parent
    own = ROOT / "src", ROOT / "src/cpp", ROOT / "src/cpp/include", emulated / "generated"
    command = [
        *(zig / "zig", "c++", "-target", f"aarch64-{system}", "-std=c++20", "-O0", "-g0"),
        *("-fno-sanitize=all", "-fblocks", "-DKVX_METAL", "-Wall", "-Wextra", "-Werror"),
        *("-Wno-missing-field-initializers", f'-DKVX_VERSION="{kvx.__version__}"'),
        *(f"-I{folder}" for folder in own),
        *(f"-isystem{folder}" for folder in (DLPACK, JSON, metal_cpp, SDK)),
        f"-idirafter{zig}/lib/libc/include/any-darwin-any",
    ]
    # The folders that CMake compiles as one unit, and then the files that it compiles alone.
    sources = list((emulated / "CMakeFiles/kvx.dir/Unity").glob("*.cxx"))
    sources += emulated.glob("src/hosts/*/CMakeFiles/*/Unity/*.cxx")
    for pattern in "cpp/*.cpp", "cpp/persist/header.cpp", "cpp/cpu/isa/*.cpp", "metal/*.cpp":
        sources += (ROOT / "src").glob(pattern)
    objects = [folder / f"{index}.o" for index in range(len(sources))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source, out: run(*command, "-c", source, "-o", out), sources, objects))
    arm64_mach_o = bytes.fromhex("cffaedfe0c000001")
    assert len(objects) > 15 and all(x.read_bytes().startswith(arm64_mach_o) for x in objects)
