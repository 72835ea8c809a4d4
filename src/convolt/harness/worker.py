"""Makes calls in another process, so that a crash or a hang costs one case and not the run."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from convolt.errors import DeviceError, Error

Returned = TypeVar("Returned")

START_SECONDS = 120  # for opening a device, which in a checkout may mean building the kernels
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Crash(Error):
    """The process died or hung, or the call raised something that nobody meant to raise."""


class WorkerProcess:
    """A child process that starts at the first call and again after a crash. We pass on its stderr."""

    def __init__(self, timeout: float, threads: int | None = None) -> None:
        self._timeout = timeout
        self._environment = {"GGML_NO_BACKTRACE": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        if threads:
            self._environment |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
        self._process: subprocess.Popen[bytes] | None = None
        self._messages = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def call(self, function: Callable[..., Returned], *arguments: Any, grace: float = 0) -> Returned:
        """Calls a function in the process. Our own errors are raised as they are, and others as `Crash`."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        alarm = threading.Timer(self._timeout + grace, expire)
        alarm.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            reply: Returned | Error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self._stop()
            last_words = self._pass_on_messages().strip().splitlines()[-1:]
            cause = f"no answer in {self._timeout:g} s" if expired.is_set() else _cause_of_death(status)
            raise Crash(": ".join([cause, *last_words])) from None
        finally:
            alarm.cancel()
        self._pass_on_messages()
        if isinstance(reply, DeviceError) or expired.is_set():
            self._stop()  # a lost device would fail every later case
        if isinstance(reply, Error):
            raise reply
        return reply

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def interrupt(self) -> None:
        """Ends the call in progress, from any thread."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._stop()
        self._messages.close()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"]
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._messages, env=self._environment
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)  # it saves its pipeline cache on the way out
            process.kill()
            with contextlib.suppress(OSError), process:
                pass

    def _pass_on_messages(self) -> str:
        self._messages.seek(0)
        text = self._messages.read().decode(errors="replace")
        self._messages.seek(0)
        self._messages.truncate()
        sys.stderr.write(text)
        return text


def _cause_of_death(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a driver prints must not end up among the replies
    requests = io.BufferedReader(io.FileIO(0))
    while requests.peek(1):
        try:
            function, arguments = pickle.load(requests)
            reply = function(*arguments)
        except Error as error:
            reply = error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            reply = Crash(f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})")
        pickle.dump(reply, replies)
        replies.flush()
