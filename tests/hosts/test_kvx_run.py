"""kvx run as a launcher, and kvx.get_plugin. These need no ggml."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kvx
import pytest
from kvx._cli import launcher

KVX_RUN = sys.executable, "-m", "kvx", "run"
# Prints the name of each signal that it gets, and ends with status 7 on SIGTERM.
LISTENER = """if True:
    import signal
    awaited = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print("ready", flush=True)
    while (number := signal.sigwait(awaited)) != signal.SIGTERM:
        print(signal.Signals(number).name, flush=True)
    raise SystemExit(7)
"""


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


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", "SIGPIPE"])
def test_it_ends_by_the_signal_that_ended_the_program(name):
    done = kvx_run("sh", "-c", f"kill -{name.removeprefix('SIG')} $$")
    assert done.returncode == -signal.Signals[name]


def test_signals_are_passed_on():
    command = [*KVX_RUN, "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        for sent in signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
            process.send_signal(sent)
            assert process.stdout.readline() == f"{sent.name}\n"
        process.terminate()
    assert process.returncode == 7


def test_ctrl_c_reaches_the_program_once():
    terminal, device = pty.openpty()
    # A session's leader gets the first terminal that it opens as its own.
    command = "sh", "-c", 'exec "$@" <"$0"', os.ttyname(device), *KVX_RUN, sys.executable
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*command, "-c", LISTENER], **options) as process:
        assert process.stdout.readline() == "ready\n"
        # Stopped, the launcher could only pass the signal on after the program has taken its own.
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        os.write(terminal, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.stdout.read() == ""
    os.close(terminal)
    os.close(device)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_plugin_in_a_folder_with_a_space_is_preloaded_beside_the_users_own(tmp_path):
    (folder := tmp_path / "my files:1").mkdir()
    plugin = shutil.copy(kvx.get_plugin("ggml"), folder)
    script = 'cat /proc/self/maps; echo "next=$KVX_GGML_NEXT_BACKEND"'
    own = {"LD_PRELOAD": "libanl.so.1", "GGML_BACKEND_PATH": "own.so"}
    command = sys.executable, "-I", launcher.__file__, plugin, "sh", "-c", script
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | own)
    assert plugin in done.stdout and "libanl" in done.stdout and "next=own.so" in done.stdout
