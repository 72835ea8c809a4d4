"""Lets the stages of a stream work at the same time, with a bounded queue after each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")

QUEUE_LENGTH = 2  # items that a stage may be ahead of the next one


def ahead(items: Iterable[Item]) -> Generator[Item]:
    """Gives the items in order, while a thread of its own makes the next few.

    An error arrives in its item's place. Closing the result ends the thread.
    """
    boxed, context = ([item] for item in items), copy_context()
    del items  # so that closing `boxed` lets go of a generator, and thereby closes it
    pool = ThreadPoolExecutor(1, "convolt-stage")
    queue: deque[Future[list[Item]]] = deque()
    try:
        while True:
            while len(queue) <= QUEUE_LENGTH:
                queue.append(pool.submit(context.run, lambda: next(boxed, [])))
            if not (box := queue.popleft().result()):
                return
            yield box.pop()
    finally:
        pool.shutdown(cancel_futures=True)
        boxed.close()


def stage(work: Callable[[Item], Made], items: Generator[Item]) -> Generator[Made]:
    """Applies `work` to each item on a thread of its own. Closing the result closes the earlier stages."""
    with closing(items):
        yield from ahead(work(item) for item in items)
