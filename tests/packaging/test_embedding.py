"""The installed library, as a program without Python meets it."""

import os
import re
import shutil

import kvx
import numpy as np
import pytest
import torch
from support.hub import GPT2, model_folder
from support.native import build_for_arm, build_for_here, build_project, on_x86_linux
from support.paths import ROOT
from support.programs import need_program, run

pytestmark = [pytest.mark.ci, on_x86_linux]
PROMPT = [464, 3139, 286, 4881, 318]  # The capital of France is


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after its installation, as a package would be."""
    folder = tmp_path_factory.mktemp("library")
    run(need_program("cmake", "cmake"), "--install", build_for_here(), "--prefix", folder / "old")
    return (folder / "old").rename(folder / "new")


def outside(source, folder, *options):
    """Builds a copy of a project, with no way to find Python."""
    shutil.copytree(source, folder / "source")
    options += "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"
    return build_project(folder / "source", folder / "build", *options)


@pytest.fixture(scope="module")
def gpt2(prefix, tmp_path_factory):
    strict = "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Wextra -Werror"
    folder = tmp_path_factory.mktemp("gpt2")
    program = outside(ROOT / "examples/gpt2", folder, f"-DCMAKE_PREFIX_PATH={prefix}", strict)
    assert "python" not in run("readelf", "-d", program / "gpt2")
    command = program / "gpt2", f"{model_folder(GPT2)}/model.safetensors"
    return lambda *arguments: [int(word) for word in run(*command, *arguments).split()]


@pytest.fixture(scope="module")
def generate():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder(GPT2))

    def greedy(tokens, count, **options):
        options |= {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return model.generate(torch.tensor([tokens]), **options)[0, len(tokens) :].tolist()

    greedy.model = model
    return greedy


def test_the_c_example_gives_transformers_tokens_and_resumes(gpt2, generate, tmp_path):
    first, second = gpt2(tmp_path / "state", 8, *PROMPT), gpt2(tmp_path / "state", 8)
    assert first + second == generate(PROMPT, 16)
    assert kvx.inspect(tmp_path / "state").tokens == PROMPT + first + second


def test_snapshots_pass_between_c_and_python(gpt2, generate, tmp_path):
    expected = generate(PROMPT, 14)
    known = PROMPT + gpt2(tmp_path / "from c", 4, *PROMPT)
    cache = kvx.transformers.load(generate.model, tmp_path / "from c", model_id="gpt2")
    cache.crop(-1)
    known += generate(known, 5, cache=cache)
    kvx.transformers.save(generate.model, cache, tmp_path / "from python", known[:-1])
    known += gpt2(tmp_path / "from python", 5, known[-1])
    assert known == PROMPT + expected


def documented_program(folder):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)[1]
    (folder / "main.c").write_text(source)
    return folder / "main.c"


@pytest.mark.parametrize("static", [False, True])
def test_pkg_config_links_the_program_in_the_docs(prefix, static, tmp_path):
    library = next(prefix.glob("lib*"))
    variables = {**os.environ, "PKG_CONFIG_PATH": str(library / "pkgconfig")}
    query = need_program("pkg-config", "pkg-config"), "--cflags", "--libs", "kvx"
    flags = run(*query, *["--static"] * static, env=variables).split()
    run("cc", documented_program(tmp_path), *flags, *["-static"] * static, "-o", tmp_path / "main")
    assert run(tmp_path / "main", env={"LD_LIBRARY_PATH": str(library)}) == "0.50\n"
    assert ("libkvx.so.0" in run("readelf", "-d", tmp_path / "main")) != static


def test_cpp_links_the_shared_library(prefix, tmp_path):
    (source := tmp_path / "project").mkdir()
    (source / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(outside CXX)
        find_package(kvx {kvx.__version__} REQUIRED)
        add_executable(step {ROOT}/examples/decode_step.cpp)
        target_link_libraries(step kvx::shared)
    """)
    program = outside(source, tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}") / "step"
    assert run(program) == "101 tokens, first output 0.50\n"


def test_the_shared_library_exports_the_public_symbols_and_no_others(prefix):
    listing = run("nm", "-DCj", "--defined-only", next(prefix.glob("lib*/libkvx.so")))
    names = {re.sub(r"^.* for |\[abi:\w+\]|[(@].*", "", line) for line in listing.splitlines()}
    names -= {"KVX_C", f"KVX_CXX_{kvx.__version__}"}  # the symbols' versions
    listed = (ROOT / "tests/public_names.txt").read_text()
    promised = re.findall(r"^kvx_(?!ggml_|executorch_)\w+", listed, re.MULTILINE)
    assert {name for name in names if "::" not in name} == set(promised)
    headers = "".join(path.read_text() for path in prefix.glob("include/kvx/*.h"))
    for name in names - set(promised):
        assert name.startswith("kvx::") and not re.search("::(core|cpu|capi|stored)::", name)
        assert name.rpartition("::")[2].lstrip("~") in headers


def test_the_module_map_holds_the_c_header(prefix, tmp_path):
    command = need_program("clang-19", "clang-19"), "-fsyntax-only", "-Werror", "-fmodules"
    command += f"-fmodules-cache-path={tmp_path}/modules", f"-I{prefix}/include"
    run(*command, documented_program(tmp_path))
    assert any((tmp_path / "modules").rglob("KVX-*.pcm"))


def test_the_arm_library_is_small_and_needs_only_the_runtimes(tmp_path):
    run("aarch64-linux-gnu-strip", build_for_arm() / "libkvx.so", "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 1_500_000
    needed = re.findall(r"NEEDED.*\[(.*)\.so", run("readelf", "-d", tmp_path / "stripped"))
    assert {"libc"} < set(needed) <= {"libc", "libm", "libstdc++", "libgcc_s", "ld-linux-aarch64"}
    segments = re.findall(r"LOAD .* (0x\w+)\n", run("readelf", "-lW", tmp_path / "stripped"))
    assert segments and all(int(alignment, 16) >= 16384 for alignment in segments)


def test_cmake_reads_the_presets():
    said = run(need_program("cmake", "cmake"), "--list-presets=all", cwd=ROOT)
    assert all(said.count(f'"{name}"') == 2 for name in ("macos", "ios", "android"))


def test_the_example_names_what_is_wrong_with_its_input(gpt2, tmp_path):
    (tmp_path / "damaged").write_bytes(np.arange(99).tobytes())
    for arguments, message in (
        ([tmp_path / "new", 1, 99999], "must be a number from 0 to 50256"),
        ([tmp_path / "new", 1], "give a token id"),
        ([tmp_path / "damaged", 1, 5], "damaged"),
    ):
        with pytest.raises(AssertionError, match=message):
            gpt2(*arguments)
