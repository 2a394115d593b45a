"""Every case of the tests that CI only samples, on the CUDA emulator."""

import pytest
from support import cuda_emulator
from support.native import on_x86_linux

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_every_case_of_the_sampled_tests_passes():
    cuda_emulator.build()
    options = "--device=cuda", "--unsampled", "-m", "sampled", "--numprocesses=2"
    done = cuda_emulator.run_python("-m", "pytest", "-q", *options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    assert "skipped" not in done.stdout
