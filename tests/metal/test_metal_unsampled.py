"""Every case of the tests that CI only samples, on the Metal emulator."""

import pytest
from support import metal_emulator
from support.native import on_x86_linux

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_every_case_of_the_sampled_tests_passes():
    folder = metal_emulator.build()
    options = "--device=metal", "--unsampled", "-m", "sampled", "--numprocesses=2"
    done = metal_emulator.run_python(folder, "-m", "pytest", "-q", *options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    assert "skipped" not in done.stdout
