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


def test_buffers_reserve_about_the_limit_of_addresses_in_all(tmp_path):
    growth = run_python(f"""
        import kvx, numpy as np
        def data_bytes():
            return int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
        cache = kvx.Cache(16, 8, 128, memory_limit=2**28, spill_dir={str(tmp_path)!r})
        seq, x = cache.sequence(), np.ones((16, 8, 128), "f")
        seq.append(0, x, x)
        before = data_bytes()
        held = [cache.buffers(layer) for layer in range(16)]
        print(data_bytes() - before)
    """)
    assert 0.9 * 2**28 < int(growth) < 1.1 * 2**28
