"""A folder on a disk that is full, slow or hung, or that someone else has changed."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import kvx
import pytest
from kvx._stores import folder
from support.paths import ROOT
from support.programs import need_program, run_python
from support.stores import (
    CHUNK_BYTES,
    assert_is_unusable,
    chunk_files,
    hit,
    one_warning,
    publish,
    round_trip,
)

pytestmark = pytest.mark.filterwarnings("error:kvx goes on")
BLOCK = 4096


def run_on_a_tmpfs(mount_options, path, source):
    """Runs a script that has a small disk of its own at `disk`, and none of root's rights to it."""
    if sys.platform != "linux":
        pytest.skip("only Linux has mount namespaces")
    mount = f'mount -t tmpfs -o {mount_options} none "$0" && exec "$@"'
    private = [need_program("unshare", "util-linux"), "-rm", "sh", "-c", mount, path]
    private += [
        need_program("setpriv", "util-linux"),
        "--bounding-set=-dac_override,-dac_read_search",
    ]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this kernel lets no process mount a private tmpfs")
    preamble = f"""
        import os, pathlib, shutil, subprocess, sys, warnings, kvx
        sys.path.append({str(ROOT / "tests")!r})
        from support.stores import *
        warnings.filterwarnings("error", "kvx")
        disk = pathlib.Path({str(path)!r})
    """
    run_python(preamble + source, prefix=private)


@pytest.mark.ci
def test_a_real_disk_keeps_a_tenth_free(tmp_path):
    source = """
        store, tenth = kvx.PrefixStore(disk), 100 << 10
        for name in range(20):
            assert round_trip(store, [name] * 100) == 96
            assert shutil.disk_usage(disk).free >= tenth
        assert shutil.disk_usage(disk).free < 3 * tenth
        assert (hit(store, [0] * 100), hit(store, [18] * 100)) == (0, 96)

        # Another program takes the last byte.
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free))
        assert round_trip(store) == 96 and shutil.disk_usage(disk).free >= tenth

        # A prefix that is larger than the disk keeps its start.
        assert 700 < round_trip(store, [77] * 1500) < 1200
        assert shutil.disk_usage(disk).free >= tenth

        shutil.rmtree(disk / "kvx-chunks-2")
        (disk / "other").write_bytes(bytes(950 << 10))
        assert_is_unusable(store, "No space left")
        (disk / "other").unlink()
        assert round_trip(store) == 96
    """
    run_on_a_tmpfs("size=1000k", tmp_path, source)


@pytest.mark.ci
def test_a_real_disk_without_inodes_or_rights(tmp_path):
    source = """
        for name in range(25):
            assert round_trip(disk, [name] * 100) == 96
        assert hit(disk, [0] * 100) == 0

        shutil.rmtree(disk / "kvx-chunks-2")
        publish(disk)
        chunk_files(disk)[0].chmod(0)
        with one_warning("Permission denied"):
            assert hit(disk) == 0
        chunk_files(disk)[0].chmod(0o644)

        (disk / "closed").mkdir(0o555)
        assert_is_unusable(kvx.PrefixStore(disk / "closed" / "new"), "Permission denied")

        subprocess.run(["mount", "-o", "remount,ro,bind", disk], check=True)
        store = kvx.PrefixStore(disk)
        with one_warning("Read-only file system"):
            for name in range(3):
                assert round_trip(store) == 96 and round_trip(store, [name] * 40) == 0
    """
    run_on_a_tmpfs("nr_inodes=100", tmp_path, source)


def report_disk(monkeypatch, capacity, free):
    status = SimpleNamespace(f_frsize=BLOCK, f_blocks=capacity // BLOCK, f_bavail=free // BLOCK)
    monkeypatch.setattr(os, "statvfs", lambda path: status)


@pytest.mark.parametrize(("capacity", "reserve"), [(1000 << 20, 100 << 20), (1 << 40, 1 << 30)])
def test_the_reserve_is_a_tenth_or_one_gib(capacity, reserve, tmp_path, monkeypatch):
    publish(tmp_path, [0] * 17)
    report_disk(monkeypatch, capacity, reserve + 3 * BLOCK)  # a chunk takes three blocks
    publish(tmp_path, [1] * 17)
    assert len(chunk_files(tmp_path)) == 2
    report_disk(monkeypatch, capacity, reserve + 2 * BLOCK)
    publish(tmp_path, [2] * 17)
    assert [hit(tmp_path, [name] * 17) for name in range(3)] == [0, 16, 16]


def test_a_disk_that_reports_no_size_is_used(tmp_path, monkeypatch):
    report_disk(monkeypatch, 0, 0)
    assert round_trip(tmp_path) == 96


@pytest.mark.parametrize("code", [errno.EDQUOT, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_quota_evicts_the_oldest(code, tmp_path, monkeypatch):
    replace, quota = os.replace, 15

    def replace_within_quota(source, target):
        if len(chunk_files(tmp_path)) > quota:
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_within_quota)
    store = kvx.PrefixStore(tmp_path)
    assert [round_trip(store, [name] * 100) for name in range(5)] == [96] * 5
    assert (hit(store, [0] * 100), hit(store, [3] * 100)) == (0, 96)
    quota = 0
    shutil.rmtree(tmp_path)
    assert_is_unusable(store, os.strerror(code))
    assert chunk_files(tmp_path) == []


@pytest.mark.parametrize("name", ["store", "store/kvx-chunks-2"])
def test_a_file_in_place_of_a_folder_is_a_miss_until_it_goes(name, tmp_path):
    store, file = kvx.PrefixStore(tmp_path / "store"), tmp_path / name
    for _ in range(2):
        shutil.rmtree(file, ignore_errors=True)
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
        assert_is_unusable(store, "Not a directory")
        assert file.read_text() == "mine"
        file.unlink()
        assert round_trip(store) == 96


def test_folders_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert_is_unusable(kvx.PrefixStore(tmp_path / "file" / "store"), "Not a directory")
    assert_is_unusable(kvx.PrefixStore(tmp_path / ("long-" * 400)), "too long")
    (tmp_path / "loop").symlink_to("loop")
    assert_is_unusable(kvx.PrefixStore(tmp_path / "loop"), "symbolic links")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert_is_unusable(kvx.PrefixStore("store"), "No such file")


def test_a_folder_that_was_deleted_is_made_again(tmp_path):
    store = kvx.PrefixStore(tmp_path / "store")
    publish(store)
    shutil.rmtree(tmp_path / "store")
    assert (hit(store), round_trip(store)) == (0, 96)


@pytest.mark.parametrize("text", [b"", b"000", b"-5\n", b"\xff" * 999, b"9" * 20 + b"\n"], ids=len)
def test_a_damaged_ledger_is_counted_again(text, tmp_path):
    publish(tmp_path)
    ledger = tmp_path / "kvx-chunks-2" / "size"
    ledger.write_bytes(text)
    assert (round_trip(tmp_path, [1] * 17), hit(tmp_path)) == (16, 96)
    assert int(ledger.read_bytes()[:20]) == 7 * CHUNK_BYTES


def test_a_ledger_that_cannot_be_opened_stops_only_writes(tmp_path):
    publish(tmp_path)
    ledger = tmp_path / "kvx-chunks-2" / "size"
    ledger.unlink()
    ledger.mkdir()
    assert_is_unusable(kvx.PrefixStore(tmp_path), "Is a directory")
    assert hit(tmp_path) == 96


def test_eviction_passes_over_what_it_cannot_remove(tmp_path):
    store = kvx.PrefixStore(tmp_path, size_limit=8 * CHUNK_BYTES)
    for name in "0" * 64, f"{'0' * 64}.{'0' * 16}.tmp":
        (tmp_path / "kvx-chunks-2" / "00" / name).mkdir(parents=True)
    assert [round_trip(store, [name] * 100) for name in range(3)] == [96] * 3
    assert hit(store, [0] * 100) == 0


def test_a_writer_that_hangs_does_not_stop_hits(tmp_path):
    publish(tmp_path)
    store = kvx.PrefixStore(tmp_path, timeout=1)
    with open(tmp_path / "kvx-chunks-2" / "size") as ledger, one_warning("no answer within 1 s"):
        fcntl.flock(ledger, fcntl.LOCK_EX)
        for name in range(3):
            assert (round_trip(store, [name] * 40), hit(store)) == (0, 96)


def test_a_mount_that_hangs_is_a_miss_from_the_start(tmp_path, monkeypatch):
    mended = threading.Event()

    def hanging(call):
        def hang(path, *arguments, **options):
            if str(path).startswith(str(tmp_path)):
                assert threading.current_thread() is not threading.main_thread()
                mended.wait()
            return call(path, *arguments, **options)

        return hang

    monkeypatch.setattr(os, "stat", hanging(os.stat))
    monkeypatch.setattr(os, "utime", hanging(os.utime))
    assert_is_unusable(kvx.PrefixStore(tmp_path, timeout=0.1), "no answer")
    mended.set()


def test_a_slow_mount_may_take_longer_than_the_timeout_in_all(tmp_path, monkeypatch):
    def slowly(call):
        return lambda *arguments: time.sleep(0.02) or call(*arguments)

    tokens = [0] * (60 * 16 + 1)
    monkeypatch.setattr(folder, "_write", slowly(folder._write))
    publish(kvx.PrefixStore(tmp_path, timeout=1), tokens)
    assert len(chunk_files(tmp_path)) == 60

    (tmp_path / "kvx-chunks-2" / "size").unlink()
    monkeypatch.setattr(folder, "_stored_file", slowly(folder._stored_file))
    assert round_trip(kvx.PrefixStore(tmp_path, timeout=1)) == 96


def test_a_child_writes_after_its_parent_ended_in_mid_write(tmp_path):
    said = run_python(f"""
        import os, sys, threading, warnings, kvx
        sys.path.append({str(ROOT / "tests")!r})
        from support.stores import publish, round_trip
        warnings.filterwarnings("error", "kvx")
        store, holds_lock = kvx.PrefixStore({str(tmp_path)!r}), threading.Event()
        replace = os.replace
        os.replace = lambda *_: holds_lock.set() or threading.Event().wait()
        threading.Thread(target=publish, args=[store]).start()
        holds_lock.wait()
        if os.fork():
            os._exit(0)
        os.replace = replace
        print(round_trip(store))
    """)
    assert said == "96"
