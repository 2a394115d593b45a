"""kvx store, and kvx inspect of chunks and stores."""

import os
import shutil

import kvx
import pytest
from kvx._cli import main
from support.paths import ROOT
from support.stores import CHUNK_BYTES, chunk_files, hit, publish


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_ls_and_rm(command, tmp_path):
    shutil.copytree(ROOT / "tests/golden/1/kvx-chunks-1", tmp_path / "kvx-chunks-1")
    for salt in "zoë", "bob", None:
        publish(tmp_path, salt=salt)
    publish(tmp_path, model_id="\x1b[2J")
    status, listed, _ = command("store", "ls", tmp_path)
    assert status == 0 and "27 chunks" in listed and "unknown (format 1)" in listed
    assert "\x1b" not in listed and "bob" not in listed
    assert command("inspect", tmp_path) == (0, listed, "")
    assert "6 chunks" in command("store", "ls", tmp_path, "--salt", "zoë")[1]

    status, out, err = command("store", "rm", tmp_path, "--salt", "zoë")
    assert (status, out) == (0, f"freed {6 * CHUNK_BYTES:,} bytes\n") and "bytes remain" in err
    assert [hit(tmp_path, salt=salt) for salt in ("zoë", "bob", None)] == [0, 96, 96]
    assert command("store", "rm", tmp_path, "--format-1")[0] == 0
    assert command("store", "rm", tmp_path, "--model-id", "m", "--salt", "")[::2] == (0, "")
    assert "12 chunks" in command("store", "ls", tmp_path)[1]
    assert command("store", "rm", tmp_path, "--all")[0] == 0
    assert command("store", "ls", tmp_path)[1] == "0 chunks, 0 bytes\n"


def test_prune(command, tmp_path):
    publish(tmp_path, salt="old")
    for path in chunk_files(tmp_path):
        os.utime(path, (1e9, 1e9))
    publish(tmp_path, salt="new")
    assert command("store", "prune", tmp_path)[1] == "freed 0 bytes\n"
    assert f"{6 * CHUNK_BYTES:,}" in command("store", "prune", tmp_path, "--ttl", "30 Days")[1]
    assert command("store", "prune", tmp_path, "--size-limit", "40 kb")[0] == 0
    assert kvx.PrefixStore(tmp_path).size() == 4 * CHUNK_BYTES and hit(tmp_path, salt="new") == 64


def test_refusals(command, tmp_path):
    for arguments, message in [
        (["rm", tmp_path], "give --model-id, --salt or both"),
        (["rm", tmp_path, "--all", "--salt", "a"], "or else one of"),
        (["ls", tmp_path / "absent"], "is no folder"),
        (["prune", tmp_path, "--ttl", "soon"], "must be a time"),
        (["prune", "memory://a", "--size-limit", "1GiB"], "is for folders"),
    ]:
        status, _, err = command("store", *arguments)
        assert status in (1, 2) and message in err
    assert os.listdir(tmp_path) == []


def test_inspect_knows_every_file_of_a_store(command, tmp_path):
    publish(tmp_path, format="kv4")
    shown = [command("inspect", path) for path in chunk_files(tmp_path)]
    assert all(status == 0 and "model_id:      m\n" in out for status, out, _ in shown)
    assert {"frames" in out for _, out, _ in shown} == {False, True}
    assert "version:       1" in command("inspect", chunk_files(ROOT / "tests/golden/1")[0])[1]
    for path in chunk_files(tmp_path):
        path.write_bytes(path.read_bytes()[:-1])
        status, _, err = command("inspect", path)
        assert status == 1 and "is a damaged chunk" in err
