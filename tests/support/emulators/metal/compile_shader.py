"""Lints a Metal source, and compiles it for the emulator.

Usage: compile_shader.py CLANG FOLDER LEVEL < SOURCE, where LEVEL is such as -O0. It prints the path
of the shared library.

KVX_EMULATOR_EDIT="MARK>>>OLD>>>NEW>>>N" first replaces
the Nth OLD in each source that holds MARK, so that tests can see what a broken shader does. Unless
MARK names a size, the libraries of the check at first use, whose size is 64, stay whole.
"""

import hashlib
import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Metal 3.0 is C++14. Like the GPU's compiler, this one may fuse within a statement.
FLAGS = shlex.split(
    "-x c++ -std=c++14 -march=native -ffp-contract=on -fno-strict-aliasing -fno-exceptions "
    "-flax-vector-conversions=none -fsanitize=alignment,array-bounds,signed-integer-overflow "
    "-fsanitize-trap=all -Wall -Wextra -Wshadow -Wdouble-promotion -Werror "
    "-Wno-unused-parameter -Wno-unused-function -Wno-psabi -fvisibility=hidden "
    "-fno-threadsafe-statics -fPIC -shared -nostdlib "
)
BUILT_INS = {
    ("uint3", "threadgroup_position_in_grid"): "position",
    ("uint", "simdgroup_index_in_threadgroup"): "self.simd_group",
    ("uint", "thread_index_in_simdgroup"): "self.lane",
}
FUNCTION_CONSTANT = r"constant bool (\w+) \[\[function_constant\((\d+)\)\]\];"
# The macros are those of base/portable.h.
SPACE = r"\b(device|constant|threadgroup|thread|KVX_GLOBAL|KVX_ARGUMENT|KVX_THREAD)\b"


def lint(source):
    """The rules of Metal that Clang's address spaces do not enforce."""
    code = re.sub(r"//.*", "", source)
    problems = [] if source.isascii() else ["the source is not ASCII"]
    for found in re.finditer(r"[^(),;{}<\n]*\w[*&](?=[ >)])", code):
        if not re.search(SPACE, found[0]):
            problems.append(f"'{found[0].strip()}' has no address space")
    problems += [f"'{cast}' is a C-style cast" for cast in re.findall(r"\([\w ]+\*\)", code)]
    for declaration, at in re.findall(r"reinterpret_cast<([^>]*)>\((.*)", code):
        if not re.match(SPACE, declaration):
            problems.append(f"the cast of '{at}' has no address space")
    if found := re.search(r"^(static |const |constexpr )+\w+ \w+(\[.*\])? =", code, re.MULTILINE):
        problems.append(f"'{found[0]}' is at program scope, but not constant")
    if found := re.search(r"\[\w*[&=]?\w*\]\s*\(|\b(new|delete|goto|virtual|throw)\b", code):
        problems.append(f"Metal has no '{found[0]}'")
    if found := re.search(r"\b(struct|class) \w+ :", re.sub(r"enum class", "", code)):
        problems.append(f"'{found[0]}' has a base, and Metal has no inheritance")
    return problems


def entry_point(name, parameters, constants):
    """The emulator's way into a kernel."""
    arguments, taken, size = [], 0, "0"
    for parameter in parameters.split(","):
        found = re.fullmatch(r"\s*(.*\S) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]\s*", parameter)
        if not found:
            sys.exit(f"{name}: '{parameter.strip()}' has no attribute")
        kind, attribute, index = found.groups()
        if attribute != "buffer":
            if (kind, attribute) not in BUILT_INS:
                sys.exit(f"{name}: a {kind} cannot be [[{attribute}]]")
            arguments.append(BUILT_INS[kind, attribute])
            continue
        if taken >> int(index) & 1 or int(index) > 30:
            sys.exit(f"{name}: buffer {index} is taken, or past the limit")
        if not kind.startswith(("device ", "constant ")):
            sys.exit(f"{name}: buffer {index} is neither device nor constant")
        taken |= 1 << int(index)
        pointer = f"({kind[:-1]}*)(ulong)buffers[{index}]"
        arguments.append(f"*{pointer}" if kind.endswith("&") else pointer)
        size = f"sizeof({kind})" if index == "0" else size
    body = f"""
        const emulator::Thread& self = *emulator::runtime->current;
        const uint* at = self.threadgroup_position;
        const uint3 position = {{at[0], at[1], at[2]}};
        {name}({", ".join(arguments)});"""
    return f'{{"{name}", [](void* const* buffers) {{{body}}}, {taken}u, {size}, {constants}u}},'


def translate(source):
    macros = dict(re.findall(r"#define (\w+) +\\\n((?:.*\\\n)*.*)", source))
    constants = sum(1 << int(index) for _, index in re.findall(FUNCTION_CONSTANT, source))
    entries = [
        entry_point(name, macros.get(parameters, parameters).replace("\\\n", " "), constants)
        for name, parameters in re.findall(r"kernel void (\w+)\((.*?)\) \{", source, re.DOTALL)
    ]
    numbers = itertools.count()

    def shared_array(found):
        array = f"{found[1]} threadgroup (*)[{found[3]}]"
        memory = f"threadgroup_memory({next(numbers)}, sizeof({found[1]}[{found[3]}]))"
        return f"auto& {found[2]} = *({array})(ulong)emulator::runtime->{memory};"

    source = re.sub(r"threadgroup (\w+) (\w+)\[(.*)\];", shared_array, source)
    source = re.sub(
        FUNCTION_CONSTANT, r"#define \1 bool(emulator::runtime->constants >> \2 & 1)", source
    )
    source = re.sub(r"\[\[[\w()]+\]\]", "", source)
    source = source.replace("__attribute__((always_inline))", "")  # it compiles sooner
    source = source.replace("<metal_stdlib>", '"metal_stdlib.h"')
    # Without these two, an optimized library could give other results, and be slow to compile.
    source = source.replace("contract(fast)", "contract(on)")
    source = re.sub(r'_Pragma\("clang loop[^"]*"\)|#pragma clang loop.*', "", source)
    return f"""{source.replace("#pragma METAL fp", "#pragma clang fp")}
        emulator::Runtime* emulator::runtime;
        extern "C" __attribute__((visibility("default")))
        const emulator::Kernel* connect_shader(emulator::Runtime* runtime) {{
          emulator::runtime = runtime;
          static const emulator::Kernel kernels[] = {{{"".join(entries)} {{}}}};
          return kernels;
        }}"""


def edited(source):
    if "KVX_EMULATOR_EDIT" not in os.environ:
        return source
    mark, old, new, place = os.environ["KVX_EMULATOR_EDIT"].split(">>>")
    starts = [found.start() for found in re.finditer(re.escape(old), source)]
    spared = "_DIM 64" in source and "_DIM" not in mark
    if mark not in source or spared or int(place) >= len(starts):
        return source
    return source[: starts[int(place)]] + new + source[starts[int(place)] + len(old) :]


def main(clang, folder, level):
    source = edited(sys.stdin.read())
    tools = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(HERE.glob("shader/*"))))
    digest = hashlib.sha256(source.encode() + tools).hexdigest()[:24]
    library = Path(folder) / f"{digest}{level}.so"
    if not library.exists():
        if problems := lint(source):
            sys.exit("\n".join(problems))
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = [clang, level, *FLAGS, f"-I{HERE / 'shader'}", "-", "-lm", "-o", unfinished]
        if subprocess.run(command, input=translate(source), text=True).returncode:
            sys.exit(1)
        unfinished.replace(library)
    print(library, end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
