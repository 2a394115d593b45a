"""benchmarks/compare.py, at sizes too small to measure anything but a planted delay."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import kvx
from support.paths import ROOT

PACKAGE = Path(kvx.__file__).parent


def compare(new, *arguments):
    tiny = "--tokens=512", "--cold-mib=1", "--threads=1"
    command = [sys.executable, ROOT / "benchmarks/compare.py", PACKAGE.parent, new]
    return subprocess.run([*command, *tiny, *arguments], capture_output=True, text=True)


def copy_whose_attend_is(folder, expression):
    shutil.copytree(PACKAGE, folder / "kvx", ignore=shutil.ignore_patterns("lib", "include"))
    with (folder / "kvx/__init__.py").open("a") as file:
        file.write("import time\nattend = Sequence.attend\n")
        file.write(f"Sequence.attend = lambda *arguments: {expression}\n")
    return folder


def test_every_case_runs():
    done = compare(PACKAGE.parent, "--rounds=1", "--tolerance=1e9")
    assert done.returncode == 0, done.stderr
    for case in "decode int4, group 4", "ops.paged_attention", "snapshot load", "model step":
        assert f"| {case} " in done.stdout


def test_a_slower_side_fails(tmp_path):
    slow = copy_whose_attend_is(tmp_path, "time.sleep(0.05) or attend(*arguments)")
    done = compare(slow, "--cases=decode float16, group 1", "--rounds=3")
    assert done.returncode == 1
    assert re.search(r"\| +9 \| +SLOWER \|", done.stdout)


def test_a_wrong_side_fails(tmp_path):
    wrong = copy_whose_attend_is(tmp_path, "1.01 * attend(*arguments)")
    done = compare(wrong, "--cases=decode int8")
    assert done.returncode == 2 and "the outputs differ by 0.01" in done.stderr


def test_mistakes_get_a_message(tmp_path):
    assert "neither a folder that holds kvx/ nor a Python" in compare(tmp_path).stderr
    assert "no case matches 'absent'" in compare(PACKAGE.parent, "--cases=absent").stderr
