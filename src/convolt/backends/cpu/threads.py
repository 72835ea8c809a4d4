"""Runs kernels on a pool of threads. NumPy lets go of the interpreter's lock inside large operations."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from convolt.cores import thread_count

Item = TypeVar("Item")

_busy = threading.Lock()


@contextmanager
def all_cores() -> Iterator[None]:
    """Reserves the cores for one run of kernels: other runs wait, and BLAS starts no threads of its own."""
    with _busy, np.errstate(all="ignore"):
        before = [(library, library.get_num_threads()) for library in _blas_libraries()]
        try:
            for library, _ in before:
                library.set_num_threads(1)
            yield
        finally:
            for library, count in before:
                library.set_num_threads(count)


def for_each(work: Callable[[Item], None], items: Sequence[Item]) -> None:
    """Calls `work` on every item. Each thread, the caller's included, takes the next when it is free."""
    if len(items) == 1:
        return work(items[0])
    pending = list(reversed(items))

    def drain() -> None:
        try:
            while True:
                try:
                    item = pending.pop()
                except IndexError:
                    return
                work(item)
        finally:
            pending.clear()  # after an error or Ctrl-C, the other threads stop too

    shares = [_Share(drain) for _ in range(min(thread_count(), len(items)) - 1)]
    try:
        for share in shares:
            _offers().put(share)
        drain()
    finally:
        for share in shares:
            share.claim.acquire()  # waits for a thread that has begun, and keeps a late one out
    for share in shares:
        if share.error:
            raise share.error
    return None


class _Share:
    """A helper thread's part in a `for_each`. An executor's futures would slow a small layer by a tenth."""

    def __init__(self, drain: Callable[[], None]) -> None:
        self._drain = drain
        self.claim = threading.Lock()
        self.error: BaseException | None = None

    def take(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                self._drain()
            except BaseException as error:
                self.error = error
            finally:
                self.claim.release()


@functools.cache
def _offers() -> SimpleQueue[_Share]:
    offers: SimpleQueue[_Share] = SimpleQueue()

    def serve() -> None:
        np.seterr(all="ignore")
        while True:
            offers.get().take()

    for _ in range(thread_count() - 1):
        threading.Thread(target=serve, name="convolt", daemon=True).start()
    return offers


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _forget_threads() -> None:
    global _busy
    _busy = threading.Lock()
    _offers.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
