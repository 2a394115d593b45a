"""Builds the C and C++ tests with CMake alone, and runs them."""

import sys

import kvx
import pytest
from support.native import build_for_here, instruction_sets
from support.programs import run


@pytest.fixture(scope="module")
def native():
    return build_for_here()


def test_this_cpu_and_emulated_avx512(native):
    emulated = {"avx-vnni-emulated", "avx512-emulated", "avx512-vnni-emulated"}
    assert {"portable", *emulated} <= set(instruction_sets(run(native / "kvx_tests")))


def test_failing_every_allocation_and_write(native):
    report = run(native / "kvx_failure_tests")
    assert "ok a_failed_allocation_changes_nothing" in report
    assert "ok a_failed_or_killed_save" in report or sys.platform != "linux"


def test_the_c_abi(native):
    assert run(native / "kvx_c_tests") == f"ok, kvx {kvx.__version__}\n"


@pytest.mark.parametrize("program", ["runtime", "sketch", "chat"])
def test_what_the_c_abi_has_for_runtimes_sketches_and_chats(native, program):
    assert run(native / f"kvx_c_{program}_tests") == "ok\n"


@pytest.mark.parametrize("program", ["first_release", "struct_size", "added_field"])
def test_the_first_c_header_with_a_library_whose_structs_are_longer(native, program):
    assert run(native / f"kvx_c_{program}_tests").startswith("ok")


def test_the_cpp_example(native):
    assert run(native / "kvx_example") == "101 tokens, first output 0.50\n"
