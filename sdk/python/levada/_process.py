"""The instance as a process: its output, its limits and its end."""

from __future__ import annotations

import faulthandler
import fcntl
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn
else:
    import _signal as signal  # Without `enum`, which is slow to import.

# Not the hard limit, which may be a billion: some programs close every possible descriptor.
_OPEN_FILES = 65536


def prepare() -> None:
    # Python was started with `-u`, so that C libraries buffer nothing. Its own lines go whole.
    streams = [
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    ]
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = streams  # type: ignore[misc]
    faulthandler.enable()
    # Each mapped buffer keeps a descriptor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def flush_output() -> None:
    # The function may have closed or replaced either stream. `suppress` would cost an import.
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


def leave_core(core: int) -> None:
    """Moves to another core if it is on this one. The kernel stays free to move it back."""
    try:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, allowed - {core})
        os.sched_setaffinity(0, allowed)
    except OSError:  # There is no other.
        return


def print_to(pipe: int) -> None:
    flush_output()
    for stream in (1, 2):
        os.dup2(pipe, stream)


def die_with(lifeline: int) -> None:
    """Has the kernel end this process when the pipe closes, whatever Python is doing."""
    if os.getpid() == 1:
        # The first process of a container ignores every signal that it does not handle.
        _exit_on(signal.SIGIO)
    else:
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, _kill_target())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    end_group()


def _exit_on(number: int) -> None:
    try:
        import ctypes

        # A handler in Python would wait for the GIL; the C library's `_exit` does not.
        libc = ctypes.CDLL(None)
        libc.signal(number, libc._exit)
    except (ImportError, OSError, AttributeError):
        signal.signal(number, lambda *_: os._exit(number))


def _kill_target() -> int:
    pid = os.getpid()
    return -pid if pid != 1 and os.getpgrp() == pid else pid


def end_group() -> NoReturn:
    """Ends this process and its subprocesses, for when the agent has gone.

    A dying agent's socket may close before its lifeline, so a plain exit could leave them behind.
    """
    flush_output()
    os.kill(_kill_target(), signal.SIGKILL)
    os._exit(0)


def exit_now(code: object) -> NoReturn:
    """As `sys.exit`, but without waiting for threads that the function left running."""
    try:
        if not isinstance(code, (int, type(None))):
            print(code, file=sys.stderr)
        flush_output()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
