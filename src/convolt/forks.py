"""What a forked process may do. It inherits its parent's locks and GPU driver, but none of their threads."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any, TypeVar

from convolt.errors import DeviceError

Kept = TypeVar("Kept")

_driver_process: int | None = None  # the id of the process that first called a GPU driver
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_driver_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def driver_is_inherited() -> bool:
    """Whether this process was forked from one that had called a GPU driver."""
    return _driver_process is not None and _driver_process != os.getpid()


def claim_driver() -> None:
    """Notes that this process is about to start a GPU driver."""
    global _driver_process
    require_own_driver()
    _driver_process = os.getpid()


def require_own_driver() -> None:
    """Comes before calls to a GPU driver. An inherited driver would wait for ever for its lost threads."""
    if driver_is_inherited():
        raise DeviceError(
            "a GPU cannot be used after a fork, as the parent process had started its driver: "
            'use the "spawn" start method of multiprocessing, or device="cpu"'
        )


def unlocked_after_fork(lock: Kept) -> Kept:
    """Returns the lock, which a forked process then finds free even if another thread held it."""
    _locks.add(lock)
    return lock


def kept_after_fork(owner: Kept) -> Kept:
    """Returns the object, which a forked process then never frees, as that would call the driver."""
    _driver_objects[id(owner)] = owner
    return owner


def _after_fork() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # free, or held by the forking thread, which will release it
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` and `threading` do with theirs
    for owner in _driver_objects.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a plain reference would be dropped at exit
    if driver_is_inherited():
        _skip_inherited_exit_handlers()


def _skip_inherited_exit_handlers() -> None:
    """Mesa registers a C exit handler that waits for its threads, and so hangs a child that ends normally.

    Handlers run latest first, after Python has shut down. These two flush C's files and leave.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes the exit status on
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
