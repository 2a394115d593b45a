"""Caches that outgrow their memory limit."""

import os
import signal
import subprocess
import sys
import textwrap

import kvx
import numpy as np
import pytest
from support import model
from support.caches import filled, step
from support.model import FORMATS, contents, normal
from support.programs import need_program, run_python

pytestmark = pytest.mark.conformance
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def open_files(folder):
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(f"{folder}/")]


@pytest.mark.parametrize("format", FORMATS)
def test_results_are_the_same_bit_for_bit(format, tmp_path, device):
    def work(**options):
        cache, seq = filled(20, layers=3, format=format, window=[None, 40, None], **options)
        sequences, seen = [seq], []
        for turn in range(4):
            sequences.append(sequences[-1].fork())
            step(cache, sequences[-1], 30 * 2**turn, seed=turn)
            sequences[-1].accept(9, [0, 3, 8])
            seen.append(cache.stats())
        q = normal(0, 2, 4, 32)
        outs = [own.attend(i, q) for own in sequences for i in range(3)]
        return outs, [contents(own, 1) for own in sequences], seen

    expected, stored, in_memory = work()
    limit = in_memory[0].used_bytes * 3 // 2
    results, spilled, seen = work(memory_limit=limit, spill_dir=tmp_path)
    assert spilled == stored and not os.listdir(tmp_path)
    if device == "cuda:0":  # the CPU serves its spilled layers, and sums in another order
        model.assert_close(results, expected, 2e-4)
    else:
        np.testing.assert_array_equal(results, expected)
    assert [x.used_bytes for x in seen] == [x.used_bytes for x in in_memory]
    assert seen[0].spilled_bytes == 0 < seen[1].spilled_bytes < seen[1].used_bytes
    assert all(x.used_bytes - x.spilled_bytes <= x.resident_bytes <= limit for x in seen)
    assert seen[-1].spilled_bytes == seen[-1].used_bytes


def test_views_and_buffers_survive_spilling_growth_and_the_cache(tmp_path):
    cache, seq = filled(16, memory_limit=4096, spill_dir=tmp_path)
    held = [np.asarray(seq.view(0)[0])]
    for tokens in 100, 5000:
        step(cache, seq, tokens, seed=tokens)
        held += [np.asarray(seq.view(0)[0]), np.asarray(cache.buffers(0).keys)[: len(seq)]]
    expected = np.asarray(seq.read(0)[0])
    cache.clear()
    step(cache, seq, 300, seed=3)
    del cache, seq
    assert all(np.array_equal(x, expected[: len(x)]) for x in held)


@on_linux
@pytest.mark.parametrize("how", ["clear", "free"])
def test_an_empty_cache_drops_its_files_and_starts_in_memory(how, tmp_path):
    cache, seq = filled(100, memory_limit=8192, spill_dir=tmp_path)
    assert len(open_files(tmp_path)) == 2
    cache.clear() if how == "clear" else seq.free()
    assert not open_files(tmp_path)
    step(cache, seq := cache.sequence(), 20, seed=1)
    assert cache.stats().spilled_bytes == 0
    model.check_attend(cache, seq, 0, normal(0, 1, 2, 32))


def test_the_folder_is_made_and_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache, seq = filled(0, memory_limit=0, spill_dir="new/caché $HOME")
    monkeypatch.chdir("/")
    step(cache, seq, 5, seed=1)
    assert cache.stats().resident_bytes == 0 and (tmp_path / "new/caché $HOME").is_dir()


def test_bad_folders(tmp_path):
    (tmp_path / "file").touch()
    for folder, message in (tmp_path / "file", "Not a directory"), ("", "cannot name a file"):
        with pytest.raises(ValueError, match=f"spill_dir is.*{message}"):
            kvx.Cache(1, 1, 8, spill_dir=folder)
    with pytest.raises(TypeError, match="spill_dir is 3 but must be a path"):
        kvx.Cache(1, 1, 8, spill_dir=3)
    with pytest.raises(ValueError, match="memory_limit is -1"):
        kvx.Cache(1, 1, 8, spill_dir=tmp_path, memory_limit=-1)


FILL = """
    import kvx, numpy as np, resource, signal, sys
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    {prepare}
    cache = kvx.Cache(2, 2, 64, format="float32", memory_limit=100_000, spill_dir={folder!r})
    seq, x = cache.sequence(), np.arange(100 * 128, dtype="f").reshape(100, 2, 64)
    try:
        while True:
            for layer in range(2):
                seq.append(layer, x, x)
    except kvx.CacheFullError as error:
        print(len(seq), error)
    assert seq.length(0) == seq.length(1)
    for layer in range(2):
        assert (np.asarray(seq.read(layer)[1]).reshape(-1, *x.shape) == x).all()
    seq.truncate(50)
    seq.append(0, x, x)
"""


@pytest.mark.cpu_only("the child makes its own cache")
def test_a_file_size_limit_is_an_error(tmp_path):
    prepare = "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    said = run_python(FILL.format(prepare=prepare, folder=str(tmp_path)))
    assert said.startswith("2000 append:") and "File too large" in said


@on_linux
def test_a_refused_first_growth_keeps_no_file(tmp_path):
    cache, seq = filled(0, memory_limit=8192, spill_dir=tmp_path, heads=8, dim=2048)
    with pytest.raises(kvx.CacheFullError):
        cache.reserve(2**34)
    assert not open_files(tmp_path) and len(seq) == 0


@pytest.mark.cpu_only("it is too large for the emulator")
def test_the_exact_copy_of_a_long_chunk_spills_too(tmp_path):
    options = {"heads": 8, "dim": 128, "format": "int4"}
    _, seq = filled(4200, memory_limit=0, spill_dir=tmp_path, **options)
    assert sys.platform != "linux" or len(open_files(tmp_path)) == 4
    q = normal(0, 1, 8, 128)
    np.testing.assert_array_equal(seq.attend(0, q), filled(4200, **options)[1].attend(0, q))


@on_linux
@pytest.mark.ci
@pytest.mark.cpu_only("the child makes its own cache")
def test_a_full_disk_is_an_error_and_is_used_to_the_end(tmp_path):
    mount = 'mount -t tmpfs -o size=4m none "$0" && exec "$@"'
    private = [need_program("unshare", "util-linux"), "-rm", "sh", "-c", mount, tmp_path]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this kernel lets no process mount a private tmpfs")
    said = run_python(FILL.format(prepare="", folder=str(tmp_path)), prefix=private)
    assert said.startswith("2000 append:") and "No space left on device" in said


@pytest.mark.cpu_only("the child makes its own cache")
def test_a_killed_process_leaves_no_file(tmp_path):
    source = f"""
        import kvx, numpy as np, os
        cache = kvx.Cache(1, 2, 64, memory_limit=0, spill_dir={str(tmp_path)!r})
        seq, x = cache.sequence(), np.ones((999, 2, 64), "f")
        seq.append(0, x, x)
        assert cache.stats().spilled_bytes > 0
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)])
    assert done.returncode == -signal.SIGKILL and not os.listdir(tmp_path)


@pytest.mark.cpu_only("the child makes its own cache")
def test_a_forked_child_cannot_touch_its_parents_files(tmp_path):
    source = f"""
        import kvx, numpy as np, os
        cache = kvx.Cache(1, 1, 8, memory_limit=0, spill_dir={str(tmp_path)!r})
        seq, x = cache.sequence(), np.ones((20, 1, 8), "f")
        seq.append(0, x, x)
        if os.fork() == 0:
            try:
                seq.write(0, 0, 2 * x, 2 * x)
            except kvx.DeviceError as error:
                cache.clear()
                print((seq.attend(0, x, k=3 * x, v=3 * x) > 2.9).all(), error, flush=True)
            os._exit(0)
        os.wait()
        assert (np.asarray(seq.read(0)[0]) == 1).all()
    """
    assert run_python(source).startswith("True this cache spilled to files before")


def test_a_snapshot_larger_than_the_limit_loads_onto_the_disk(tmp_path):
    _, seq = filled(200, layers=2, format="int8")
    seq.save(tmp_path / "a")
    cache = kvx.Cache(2, 2, 32, format="int8", memory_limit=5000, spill_dir=tmp_path)
    loaded = cache.load(tmp_path / "a")
    assert contents(loaded, 2) == contents(seq, 2) and cache.stats().spilled_bytes > 0


def test_a_memory_warning_drops_prefixes_and_can_spill_the_rest(tmp_path):
    cache, seq = filled(40, layers=2, format="int4", memory_limit="1GiB", spill_dir=tmp_path)
    with cache.sequence() as other:
        step(cache, other, 320, seed=1)
        other.publish(range(320))
    before, held = cache.stats(), contents(seq, 2)
    released = cache.release_memory()
    after = cache.stats()
    assert (before.prefix_blocks, after.prefix_blocks) == (20, 0) and after.spilled_bytes == 0
    assert released >= before.resident_bytes - after.resident_bytes > 0
    assert cache.release_memory(spill=True) >= after.resident_bytes == after.used_bytes
    assert cache.stats().resident_bytes == 0 and contents(seq, 2) == held
    step(cache, seq, 30, seed=2)
    with pytest.raises(ValueError, match="has no spill_dir"):
        filled(1)[0].release_memory(spill=True)
