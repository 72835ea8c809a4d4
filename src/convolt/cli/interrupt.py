"""Makes Ctrl-C act at once, even while the main thread is deep in a driver or in Pillow."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from convolt.atomic import discard_unfinished

INTERRUPTED = 130

_GRACE_SECONDS = 0.4  # for the main thread to notice by itself


@contextmanager
def exit_on_interrupt(tidy: Callable[[], None]) -> Iterator[None]:
    """On Ctrl-C, calls `tidy`, perhaps from another thread, and ends the process."""
    leaving = threading.Lock()

    def leave() -> NoReturn:
        try:
            leaving.acquire()
            tidy()
            sys.stderr.flush()
        finally:
            discard_unfinished()
            os._exit(INTERRUPTED)  # an orderly exit would free devices that other threads are still using

    # Python runs a handler only between the main thread's bytecodes, but tells this socket at once.
    told, telling = socket.socketpair()

    def watch() -> None:
        with told:
            while number := told.recv(1):
                if number[0] == signal.SIGINT:
                    time.sleep(_GRACE_SECONDS)
                    leave()

    threading.Thread(target=watch, name="convolt-interrupt", daemon=True).start()
    with telling:
        telling.setblocking(False)
        previous = signal.set_wakeup_fd(telling.fileno())
        try:
            yield
        except KeyboardInterrupt:
            leave()
        finally:
            signal.set_wakeup_fd(previous)
