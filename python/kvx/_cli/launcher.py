"""Runs a program with the ggml plug-in, passes signals on to it, and ends as it ends.

Usage: launcher.py PLUGIN PROGRAM [ARGUMENT ...]. It imports only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

PASSED_ON = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
FROM_KEYBOARD = signal.SIGINT, signal.SIGQUIT
PRELOAD = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"

# The plug-in writes these words to its report. The first that is there says why it went unused.
REASONS = {
    "declined": "it serves none of this model's attention, as it said above",
    "refused": "it left this ggml alone, as it said above",
    "active": "no flash attention ran on the CPU. It is off, or the layers are on a GPU",
}
NEVER_LOADED = (
    "the program started no CPU back end of a shared ggml. Build it with -DBUILD_SHARED_LIBS=ON, "
    "or, in Python, call kvx.llama_cpp.install()"
)


def environment_with(plugin: str, folder: Path) -> dict[str, str]:
    environment = dict(os.environ)
    # The loader splits its list at spaces and colons, and has no way to quote them.
    if " " in plugin or ":" in plugin:
        link = folder / Path(plugin).name
        link.symlink_to(plugin)
        plugin = str(link)
    environment[PRELOAD] = ":".join(filter(None, [environment.get(PRELOAD), plugin]))
    if own_backend := environment.get("GGML_BACKEND_PATH"):
        environment.setdefault("KVX_GGML_NEXT_BACKEND", own_backend)
    environment["GGML_BACKEND_PATH"] = plugin
    environment["KVX_GGML_REPORT"] = str(folder / "report")
    return environment


def is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
    """Wait for a signal. Return it, and whether the terminal sent it to the program as well."""
    if sys.platform == "darwin":  # which cannot tell the sender
        number = signal.sigwait(awaited)
        return number, number in FROM_KEYBOARD and is_in_foreground()
    arrived = signal.sigwaitinfo(awaited)
    return arrived.si_signo, arrived.si_signo in FROM_KEYBOARD and arrived.si_code > 0


def run_to_end(command: list[str], environment: dict[str, str]) -> int:
    """Return the program's exit status, or the negated number of the signal that ended it."""
    awaited = PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # A signal that is ignored may be dropped.
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    program = os.posix_spawnp(
        command[0],
        command,
        environment,
        setsigmask=blocked_before,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
    )
    while True:
        number, has_reached_program = next_signal(awaited)
        ended, status = os.waitpid(program, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        # llama.cpp takes a second Ctrl-C as an order to stop at once.
        if number != signal.SIGCHLD and not has_reached_program:
            os.kill(program, number)


def say_if_unused(report: Path) -> None:
    # A cleaner of old files may have taken the report, and the reader of the output may be gone.
    with contextlib.suppress(OSError):
        events = report.read_text().split()
        if "served" not in events:
            reason = next((REASONS[event] for event in REASONS if event in events), NEVER_LOADED)
            os.write(2, f"kvx was not used: {reason}.\n".encode())


def end_by_signal(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The program has left the core that matters.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def main(plugin: str, *command: str) -> int:
    with tempfile.TemporaryDirectory(prefix="kvx-run-") as name:
        folder = Path(name)
        (folder / "report").touch()
        try:
            status = run_to_end(list(command), environment_with(plugin, folder))
        except OSError as error:
            print(f"kvx: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126  # as shells do
        say_if_unused(folder / "report")
    if status < 0:
        end_by_signal(-status)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
