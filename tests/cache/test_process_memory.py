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


def test_reading_from_a_folder_store_leaves_no_buffers_behind(tmp_path):
    start = f"""
        import kvx, numpy as np
        from support.memory_histories import Watched
        store = kvx.PrefixStore({str(tmp_path)!r})
        run, ids = Watched(2**26, 4, 8, 128, model_id="m", prefix_store=store), np.arange(4001)
    """
    write = "    run.step(run.cache.sequence(), 4000).publish(ids[:-1])"
    run_python(start + write, cwd=ROOT / "tests")
    read = """
        for _ in range(3):
            run.cache.clear()
            assert len(run.call(run.cache.match, ids)) > 3700
        print(run.peak)
    """
    assert int(run_python(start + read, cwd=ROOT / "tests")) <= 1.05 * 2**26 + 16e6
