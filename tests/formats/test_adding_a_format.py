"""A new format needs its struct, its line in the list and its enum value, or nothing compiles."""

import os
import re
import shutil
import subprocess

import pytest
from support.native import DLPACK, on_x86_linux
from support.paths import ROOT, TESTS
from support.programs import need_program

# The members of a format that keeps only the sign of each value.
MEMBERS = {
    "kName": 'KVX_FORMAT_NAMES("sign", "")',
    "kCodeType": "KVX_CONSTANT Element kCodeType = kU8;",
    "kRowShape": "KVX_CONSTANT RowShape kRowShape = RowShape::kWholeGroups;",
    "kHeaderBytes": "KVX_CONSTANT int kHeaderBytes = 0;",
    "kGroupBytes": "KVX_CONSTANT int kGroupBytes = kGroupValues;",
    "kScaling": "KVX_CONSTANT Scaling kScaling = Scaling::kNone;",
    "kGreatestCode": "KVX_CONSTANT int kGreatestCode = 0;",
    "kRotates": "KVX_CONSTANT bool kRotates = false;",
    "kKeepsExactTokens": "KVX_CONSTANT bool kKeepsExactTokens = false;",
    "decode": """
        KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
          return group[i] != 0 ? -1.0f : 1.0f;
        }""",
    "encode": """
        template <class Group>
        KVX_INLINE static void encode(Group group) {
          for (int i = 0; i < kGroupValues; i += kLanes) {
            group.store(i, to_bytes(as_ints(group.values(i)) >> 31), kGroupValues - i);
          }
        }""",
}
FUNCTIONS = "decode", "encode"


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def sources_with_sign(folder, members=MEMBERS, *, listed=True, in_enum=True):
    """Copies src/ and adds the format to the copy, as the first one."""
    src = shutil.copytree(ROOT / "src", folder / "src")
    body = "\n".join(members.values())
    (src / "cpp/formats/sign.h").write_text(
        '#pragma once\n#include "formats/codec.h"\n'
        f"namespace KVX_CODEC_NAMESPACE {{\nstruct Sign {{\n{body}\n}};\n}}\n"
    )
    if listed:
        list_h, macro = src / "cpp/formats/list.h", "#define KVX_FORMATS(X)"
        replace(list_h, macro, f'#include "formats/sign.h"\n{macro} X(Sign)')
    if in_enum:
        enum = "enum class Format : uint8_t {"
        replace(src / "cpp/include/kvx/options.h", enum, f"{enum} kSign,")
    return src


def without(member):
    return {name: text for name, text in MEMBERS.items() if name != member}


def errors_of(*command, source=None):
    """Returns what a compiler says if it fails, and None if it succeeds."""
    done = subprocess.run(list(map(str, command)), input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else None


def folders(src):
    return f"-I{src}", f"-I{src}/cpp", f"-I{src}/cpp/include", f"-isystem{DLPACK}"


def check_syntax(src, name):
    compiler = os.environ.get("CXX", "c++")
    return errors_of(compiler, "-std=c++20", "-fsyntax-only", *folders(src), src / name)


def table_errors(src):
    return check_syntax(src, "cpp/formats/table.cpp")


def cpu_errors(src):
    return check_syntax(src, "cpp/cpu/isa/portable.cpp")


def cuda_errors(src):
    nvcc, module = need_program("nvcc", "cuda-nvcc"), src / "cuda/kernels/module.cu"
    options = "-ptx", "-std=c++20", "-arch=sm_80", "-Xcicc", "-O0"
    return errors_of(nvcc, *options, f"-I{src}", f"-I{src}/cpp", module, "-o", src / "module.ptx")


def metal_errors(src):
    """Compiles store, gather and the loads of attention, with the emulator's library."""
    # To C++, a function constant is a constant that lacks its value.
    rows = src / "metal/shaders/rows.metal"
    rows.write_text(re.sub(r"\[\[function_constant\(\d+\)\]\]", "= false", rows.read_text()))
    shader_headers = TESTS / "support/emulators/metal/shader"
    lines = ['#include "metal_stdlib.h"', "using namespace metal;", "#define KVX_ROWS 1"]
    for name in "KVX", "KVX_KEY", "KVX_VALUE":
        lines += [f"#define {name}_FORMAT kvx::Sign", f"#define {name}_DIM 64"]
    lines += ['#include "metal/shaders/transfer.metal"', '#include "metal/shaders/loads.metal"']
    lines += ["float4 first_four(device const uchar* row) { return decode4<Sign, 64>(row, 0); }"]
    clang = need_program("clang++-19", "clang-19")
    options = "-x", "c++", "-std=c++14", "-fsyntax-only", "-w", f"-I{shader_headers}"
    return errors_of(clang, *options, *folders(src), "-", source="\n".join(lines))


BACK_ENDS = [
    cpu_errors,
    pytest.param(cuda_errors, marks=[pytest.mark.ci, on_x86_linux]),
    pytest.param(metal_errors, marks=[pytest.mark.ci, on_x86_linux]),
]


@pytest.mark.parametrize("errors", [table_errors, *BACK_ENDS])
def test_three_files_are_enough(tmp_path, errors):
    assert errors(sources_with_sign(tmp_path)) is None


@pytest.mark.parametrize("errors", BACK_ENDS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_no_back_end_compiles_without_both_functions(tmp_path, errors, function):
    said = errors(sources_with_sign(tmp_path, without(function)))
    assert any("error" in line and function in line and "Sign" in line for line in said.split("\n"))


@pytest.mark.parametrize("member", [name for name in MEMBERS if name not in FUNCTIONS])
def test_no_trait_has_a_silent_default(tmp_path, member):
    assert member in table_errors(sources_with_sign(tmp_path, without(member)))


@pytest.mark.parametrize("step", ["listed", "in_enum"])
def test_the_list_and_the_enum_must_name_the_same_formats(tmp_path, step):
    assert "kSign" in table_errors(sources_with_sign(tmp_path, **{step: False}))


def test_the_list_and_the_enum_must_have_the_same_order(tmp_path):
    src = sources_with_sign(tmp_path)
    replace(src / "cpp/formats/list.h", "X(Float32)", "")
    replace(src / "cpp/formats/list.h", "X(Sign)", "X(Float32) X(Sign)")
    assert "must follow the order of kvx::Format" in table_errors(src)


def test_a_quantized_format_cannot_pass_for_a_plain_one(tmp_path):
    members = MEMBERS | {"kCodeType": "KVX_CONSTANT Element kCodeType = kF16;"}
    assert "may have their own types" in table_errors(sources_with_sign(tmp_path, members))
