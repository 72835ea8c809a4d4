"""Runs a program so that it seems to have been started directly: its streams, signals and exit status."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80  # the origin of a terminal's signals


def run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or minus the signal that ended it. Raises OSError if it cannot start."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the program too
        return subprocess.call(command, env=environment)

    # What was ignored, as by nohup, stays ignored in the program.
    numbers = {signal.Signals[name] for name in _PASSED_ON}
    numbers = {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    early: list[int] = []  # the program may be running, and answering, before `Popen` returns
    for number in numbers:
        signal.signal(number, lambda received, _: early.append(received))
    program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_end_with_parent)

    def pass_on(number: int, _: object) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            program.send_signal(number)

    for number in numbers:
        signal.signal(number, pass_on)
    for received in early:
        pass_on(received, None)
    _pass_on_by_origin(program, numbers)
    return program.wait()


def exit_like(status: int) -> NoReturn:
    """Ends this process as the program ended."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _end_with_parent() -> None:
    """SIGKILL cannot be passed on, but Linux can be asked to send it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _is_in_foreground() -> bool:
    """Says whether a Ctrl-C reaches the program by itself. Many programs quit at a second one."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _pass_on_by_origin(program: subprocess.Popen[bytes], numbers: set[signal.Signals]) -> None:
    """Linux says who sent a signal, so there is no need to guess whether the program has had it too."""
    if sys.platform != "linux":
        return
    awaited = {*numbers, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def tell_of_end(waiter: int) -> None:
        program.wait()
        signal.pthread_kill(
            waiter, signal.SIGCHLD
        )  # the kernel's own may have come early, or to another thread

    threading.Thread(target=tell_of_end, args=[threading.get_ident()]).start()
    while program.returncode is None:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD or received.si_pid == program.pid:
            continue
        # When a terminal hangs up, only the leader of its session is told.
        is_ours_alone = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        if received.si_code != _SI_KERNEL or is_ours_alone:
            program.send_signal(received.si_signo)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
