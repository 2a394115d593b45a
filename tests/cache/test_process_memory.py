"""The growth of the whole process, against memory_limit."""

import sys

import pytest
from support.memory_histories import HISTORIES
from support.paths import ROOT
from support.programs import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize("name", HISTORIES)
def test_the_process_stays_within_the_limit_after_every_call(name):
    source = f"from support.memory_histories import measure; print(*measure({name!r}))"
    limit, peak = map(int, run_python(source, cwd=ROOT / "tests").split())
    assert limit / 2 < peak <= 1.05 * limit + 16e6
