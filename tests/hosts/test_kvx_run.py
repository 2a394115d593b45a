"""kvx run as a launcher, and kvx.get_plugin. These need no ggml."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kvx
import pytest
from kvx._cli.run import environment_with
from support.programs import run

KVX_RUN = sys.executable, "-m", "kvx", "run"


def kvx_run(*words, **options):
    return subprocess.run([*KVX_RUN, *words], capture_output=True, text=True, **options)


def test_get_plugin():
    assert Path(kvx.get_plugin(" GGML")).is_file() and Path(kvx.get_plugin("onnxruntime")).is_file()
    with pytest.raises(ValueError, match="name is 'llama' but must be 'ggml' or 'onnxruntime'"):
        kvx.get_plugin("llama")


def test_arguments_input_and_status_pass_through_and_it_says_that_it_went_unused():
    words = "--try", "--", "a b", "$HOME", "", "-h"
    script = 'printf "<%s>" "$@"; cat; exit 3'
    done = kvx_run("--", "sh", "-c", script, "sh", *words, input="typed")
    assert (done.returncode, done.stdout) == (3, "<--try><--><a b><$HOME><><-h>typed")
    assert done.stderr.startswith("kvx was not used: ") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(("flags", "expected"), [([], "<>"), (["--try"], "<1>")])
def test_try_reaches_the_plugin(flags, expected):
    assert kvx_run(*flags, "--", "sh", "-c", 'printf "<$KVX_GGML_TRY>"').stdout == expected


def test_the_precision_reaches_the_plugin():
    done = kvx_run("--precision", "EXACT", "--", "sh", "-c", 'printf "<$KVX_PRECISION>"')
    assert done.stdout == "<exact>"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "no program to run"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--", "/"], 126, "cannot run '/'"),
    ],
)
def test_a_program_that_cannot_run(words, status, message):
    done = kvx_run(*words)
    assert done.returncode == status and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGPIPE"])
def test_it_ends_by_the_signal_that_ended_the_program(name):
    done = kvx_run("sh", "-c", f"kill -{name.removeprefix('SIG')} $$")
    assert done.returncode == -signal.Signals[name]


def test_the_program_is_the_process_that_was_started_so_that_each_signal_reaches_it_once(tmp_path):
    source = """if True:
        import os, signal
        try:
            os.wait()
        except ChildProcessError:
            print(os.getpid(), flush=True)
        signal.pause()
    """
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    command, environment = [*KVX_RUN, sys.executable, "-c", source], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=os.environ | environment, **options) as process:
        assert int(process.stdout.readline()) == process.pid and any(tmp_path.iterdir())
        os.killpg(process.pid, signal.SIGKILL)
        assert process.stderr.read().startswith(b"kvx was not used")
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_plugin_in_a_folder_with_a_space_is_preloaded_beside_the_users_own(tmp_path, monkeypatch):
    (folder := tmp_path / "my files:1").mkdir()
    plugin = shutil.copy(kvx.get_plugin("ggml"), folder)
    monkeypatch.setenv("LD_PRELOAD", "libanl.so.1")
    monkeypatch.setenv("GGML_BACKEND_PATH", "own.so")
    environment = environment_with(plugin, tmp_path)
    loaded = run("cat", "/proc/self/maps", env=environment)
    assert plugin in loaded and "libanl" in loaded
    assert environment["KVX_GGML_NEXT_BACKEND"] == "own.so"
