"""scripts/gpu's report and limits, and tests that lack a package."""

import os
import subprocess
import sys

import pytest
from support.paths import ROOT


def gpu_script(*arguments, **variables):
    command = [sys.executable, ROOT / "scripts/gpu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def fake_sanitizer(folder, body):
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "compute-sanitizer").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_each_stage_replaces_its_own_part_of_the_report(tmp_path):
    path = fake_sanitizer(tmp_path, 'echo "$1 $KVX_CUDA_EXACT_ALLOCATIONS"; [ "$1" != "$BAD" ]')
    done = gpu_script(
        "sanitizer", "packages", "--folder", tmp_path, PATH=path, BAD="--tool=racecheck"
    )
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1 and "--tool=synccheck 1" in report
    assert report.index("## packages: passed") < report.index("## sanitizer: FAILED")
    assert gpu_script("sanitizer", "--folder", tmp_path, PATH=path, BAD="").returncode == 0
    report = (tmp_path / "report.md").read_text()
    assert "## packages: passed" in report and "FAILED" not in report


def test_a_stage_stops_at_its_limit_and_keeps_what_was_printed(tmp_path):
    path = fake_sanitizer(tmp_path, "echo started; sleep 600 & wait")
    done = gpu_script("sanitizer", "--folder", tmp_path, "--seconds=1", PATH=path)
    assert done.returncode == 1 and "started\n\nStopped at the stage's time limit" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test"], "no stage 'test'. Choose from: download"),
        (["download"], "Pass --wheels"),
        (["--wheels", "nowhere"], "nowhere has no wheels"),
    ],
)
def test_mistakes(arguments, message):
    done = gpu_script(*arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("in_ci", [False, True])
def test_what_lacks_an_optional_package_skips_alone_except_in_ci(in_ci, pytester, monkeypatch):
    monkeypatch.setenv("CI", "true" if in_ci else "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    pytester.makeconftest("import sys; sys.modules['gguf'] = None")
    pytester.makepyfile(
        test_whole="import gguf",
        test_some="""
            def test_needs_it(): import gguf
            def test_does_not(): pass
            def test_is_wrong(): import no_such_package
        """,
    )
    done = pytester.runpytest_subprocess(
        "-p", "support.optional", "--continue-on-collection-errors"
    )
    if in_ci:
        done.assert_outcomes(passed=1, failed=2, errors=1)
    else:
        done.assert_outcomes(passed=1, failed=1, skipped=2)
