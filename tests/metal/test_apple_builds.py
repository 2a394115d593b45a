"""The library as a Mac would get it, compiled and linked on Linux."""

import plistlib
import re

import pytest
from kvx.mlx_lm._primitive import compiler_arguments
from support import apple
from support.native import on_x86_linux
from support.paths import ROOT

pytestmark = [pytest.mark.ci, on_x86_linux]
MACOS = "macos.13.0"
# The C functions in Apple's list of APIs that need a reason.
NEED_A_REASON = {
    "FileTimestamp": "stat fstat fstatat lstat getattrlist getattrlistbulk fgetattrlist",
    "DiskSpace": "statfs statvfs fstatfs fstatvfs",
    "SystemBootTime": "mach_absolute_time",
}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return apple.compile_library(MACOS, tmp_path_factory.mktemp("macos"))


def test_the_library_links_beside_a_host_with_metal_cpp(objects, tmp_path):
    apple.check_links_beside_metal_cpp(MACOS, tmp_path, objects)


def test_that_link_fails_if_two_parts_define_metal_cpp(tmp_path):
    hosts = [apple.compile_metal_cpp_host(MACOS, tmp_path / name) for name in ("a.o", "b.o")]
    with pytest.raises(AssertionError, match="duplicate symbol"):
        apple.link(MACOS, tmp_path / "program.dylib", *hosts)


def test_no_strong_symbol_could_be_a_hosts_too(objects):
    defined = apple.symbols(objects, "--defined-only", "--no-weak")
    assert len(defined) > 500 and [name for name in defined if "kvx" not in name] == []


def test_the_library_needs_one_symbol_of_metals(objects):
    needed = apple.symbols(objects, "--undefined-only")
    assert [name for name in needed if "MTL" in name] == ["_MTLCreateSystemDefaultDevice"]


def test_the_privacy_manifest_declares_what_the_library_calls(objects):
    needed = apple.symbols(objects, "--undefined-only")
    used = {
        f"NSPrivacyAccessedAPICategory{category}"
        for category, functions in NEED_A_REASON.items()
        if any(f"_{name}" in needed for name in functions.split())
    }
    manifest = plistlib.loads((ROOT / "cmake/PrivacyInfo.xcprivacy").read_bytes())
    entries = manifest["NSPrivacyAccessedAPITypes"]
    assert {entry["NSPrivacyAccessedAPIType"] for entry in entries} == used
    assert all(entry["NSPrivacyAccessedAPITypeReasons"] for entry in entries)


def test_every_selector_is_one_of_apples():
    def found_in(paths, pattern):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    headers = (apple.mlx_for_a_mac() / "include/metal_cpp").rglob("*.hpp")
    apples = found_in(headers, r'PRIVATE_DEF_SEL\(\s*\w+,\s*"([\w:]+)"')
    own = found_in((ROOT / "src/metal").glob("*.*"), r'(?:send|responds_to)<\s*"([\w:]+)"')
    # That one is of MPSCommandBuffer, which metal-cpp lacks.
    assert len(own) > 40 and own - apples == {"rootCommandBuffer"}


def test_the_mlx_primitives_gpu_half_finds_all_that_it_uses_in_mlx(tmp_path):
    mlx = apple.mlx_for_a_mac()
    arguments = compiler_arguments(mlx, with_metal=True)
    source = next(x for x in arguments if x.endswith(".cpp"))
    options = [x for x in arguments if x.startswith(("-D", "-isystem"))]
    compiled = apple.compile_object("macos.14.0", source, tmp_path / "primitive.o", *options)
    needed = {
        x for x in apple.symbols([compiled], "--undefined-only") if re.search("mlx|MTL|NS::", x)
    }
    assert any("get_command_encoder" in name and "metal" in name for name in needed)
    assert needed - apple.symbols([mlx / "lib/libmlx.dylib"], "--defined-only") == set()
