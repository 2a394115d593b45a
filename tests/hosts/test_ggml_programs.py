"""The ggml plug-in in whole programs, most of them built from source, and with real models."""

import os
import re
import subprocess
import sys

import kvx
import pytest
from support.ggml_releases import (
    FOLDER,
    KVX_RUN,
    PREBUILT_LLAMA,
    build_llama,
    conda_prefix,
    llama_source,
    tiny_model,
)
from support.hub import model_folder
from support.native import ARM_OPTIONS, build_for_arm, build_project, on_x86_linux
from support.paths import ROOT
from support.programs import need_program, run
from support.whisper_file import write_whisper

pytestmark = [pytest.mark.slow, on_x86_linux]
HOSTS = ROOT / "tests/hosts"


def output_of(*command, **options):
    """Runs a command, which must succeed, and returns its output and its errors."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout, done.stderr


def node_counts(errors):
    found = re.search(r"kvx: served (\d+) attention nodes, and left (\d+)", errors)
    return int(found[1]), int(found[2])


@pytest.fixture(scope="module")
def libraries():
    """llama.cpp's libraries, with the CPU's back end loaded at run time, as in its releases."""
    return build_llama("loadable", "-DGGML_BACKEND_DL=ON", target="llama ggml-cpu") / "bin"


def linked_to(libraries):
    headers = f"-I{llama_source()}/include", f"-I{llama_source()}/ggml/include"
    return *headers, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml", "-lggml-base"


def test_the_declarations_agree_with_ggmls_headers():
    headers = ROOT / "src", llama_source() / "ggml/include", llama_source() / "ggml/src"
    flags = "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in headers)
    run("c++", *flags, HOSTS / "ggml_abi_test.cpp")


def test_ggmls_own_tests_of_flash_attention():
    libraries = build_llama("optimized", "-DCMAKE_BUILD_TYPE=Release") / "bin"
    program = libraries / "test-backend-ops"
    if not program.exists():
        source = llama_source() / "tests/test-backend-ops.cpp"
        run("c++", "-std=c++17", "-O1", source, "-o", program, *linked_to(libraries))
    output, errors = output_of(*KVX_RUN, program, "-o", "FLASH_ATTN_EXT", "-b", "CPU")
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", output).groups())
    served, left = node_counts(errors)
    print(f"{passed} of {cases} cases pass. kvx served {served} nodes, and left {left} to ggml.")
    # The reference's nodes would double the count, if kvx computed those too.
    assert passed == cases and cases / 2 < served + left <= 1.1 * cases and served > left


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_perplexity_is_stocks(cache, tmp_path):
    model, checkpoint = FOLDER / "smollm2.gguf", model_folder("HuggingFaceTB/SmolLM2-135M")
    if not model.exists():
        converter = llama_source() / "convert_hf_to_gguf.py"
        run(sys.executable, converter, checkpoint, "--outtype", "q8_0", "--outfile", model)
    program = conda_prefix(PREBUILT_LLAMA) / "bin/llama-perplexity"
    command = program, "-m", model, "-f", ROOT / "LICENSE", "-c", "1024", "--chunks", "1"
    command += "-ctk", cache, "-ctv", cache
    logs = ["".join(output_of(*launcher, *command)) for launcher in ((), KVX_RUN)]
    stock, served = (float(re.search(r"PPL = ([\d.]+)", log)[1]) for log in logs)
    print(f"{cache}: stock {stock}, kvx {served}")
    assert abs(served / stock - 1) < 0.005 and node_counts(logs[1])[0] > 0


def test_whisper_cpp_hears_the_same(tmp_path):
    write_whisper(model_folder("openai/whisper-tiny"), tmp_path / "whisper.bin")
    sentence = "The quick brown fox jumps over the lazy dog"
    run(need_program("flite", "flite"), "-voice", "rms", "-t", sentence, "-o", tmp_path / "a.wav")
    program = conda_prefix("whisper.cpp=1.8.3") / "bin/whisper-cli"
    command = program, "-m", tmp_path / "whisper.bin", "-f", tmp_path / "a.wav", "-nt", "-t", "2"
    (stock, _), (heard, errors) = (output_of(*launcher, *command) for launcher in ((), KVX_RUN))
    assert heard == stock and sentence.lower() in heard.lower()
    assert node_counts(errors)[0] > 50 and node_counts(errors)[1] == 0


def test_llama_cpp_python_with_the_call_in_the_docs(libraries, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "diskcache")
    page = (ROOT / "docs/llama-cpp.md").read_text()
    source = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    tiny_model(tmp_path).rename(tmp_path / "model.gguf")
    paths = llama_source().parent.parent, tmp_path, os.environ.get("PYTHONPATH", "")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "KVX_GGML_VERBOSE": "1"}
    variables["LLAMA_CPP_LIB_PATH"] = str(libraries)
    variables["GGML_BACKEND_PATH"] = str(libraries / "libggml-cpu.so")
    options = {"cwd": tmp_path, "env": os.environ | variables}
    output, errors = output_of(sys.executable, "-c", source, **options)
    assert " w" in output and node_counts(errors)[0] > 0


def check_app(*command):
    """The app compares kvx with ggml on the same bytes. test_ggml_nodes.py bounds "fast"."""
    served, squared_error = run(*command, env=os.environ | {"KVX_PRECISION": "exact"}).split()
    assert served == "1" and 0 < float(squared_error) < 5e-4


def test_an_app_that_links_ggml_statically():
    options = f"-DGGML_SOURCE={llama_source()}/ggml", f"-Dkvx_DIR={kvx.get_cmake_dir()}"
    folder = build_project(HOSTS / "ggml_app", FOLDER / "static-app", *options, target="app")
    assert "ggml" not in run("readelf", "-d", folder / "app")
    check_app(folder / "app")


def test_the_aarch64_plugin_under_qemu(tmp_path):
    libraries = build_llama("aarch64", *ARM_OPTIONS, "-DGGML_OPENMP=OFF") / "bin"
    plugin = build_for_arm() / "libkvx_ggml.so"
    sources = HOSTS / "ggml_app/main.c", f"-I{kvx.get_include()}", plugin
    links = *linked_to(libraries), "-lggml-cpu", "-lm"
    run("aarch64-linux-gnu-gcc", *sources, *links, "-o", tmp_path / "app")
    qemu = need_program("qemu-aarch64", "qemu-user"), "-L", "/usr/aarch64-linux-gnu"
    check_app(*qemu, "-E", f"LD_LIBRARY_PATH={plugin.parent}", tmp_path / "app")
