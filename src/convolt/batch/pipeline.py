"""Moves files through three overlapping phases: reading, computing on workers, and saving.

Their threads are daemons, so that Ctrl-C need not wait for a large picture to be decoded or compressed.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from convolt.atomic import atomic_file
from convolt.batch.targets import prepare_folder
from convolt.batch.task import FileJob, Task, as_error
from convolt.batch.workers import Computed, FileWorker, UnpreparedError, is_loss
from convolt.cores import thread_count
from convolt.errors import DeviceError, Error
from convolt.runtime.inspection.profile import Profile

# There is a reader and a saver for each core, and each holds one file.
FEW_FILES = 4  # for each worker, which are read ahead whatever their size
MAX_UNCOMPUTED_BYTES = 2**29  # more are read ahead as far as this goes, if all are like the largest so far
MAX_UNSAVED_BYTES = 2**29  # past this, only one result at a time is being saved

_WRITE_BYTES = 2**22  # between looks at whether to stop
_WAKE_SECONDS = 0.1  # a wait without an end can be deaf to Ctrl-C


class Outcome(NamedTuple):
    place: int  # among the jobs
    job: FileJob
    lines: list[str] | None = None
    profile: Profile | None = None
    verdict: str | None = None
    error: Error | None = None
    was_tried: bool = True  # False if no worker was left for it


class Listener(Protocol):
    """Hears of a batch's progress, from any thread. An error that it raises ends the batch."""

    def notice(self, message: str) -> None: ...

    def stepped(self, job: FileJob, done: int, total: int) -> None: ...

    def finished(self, outcome: Outcome) -> None:
        """Is called once for each job, in any order."""


@dataclass(eq=False)
class _Item:
    place: int
    job: FileJob
    data: Any = None
    is_read: bool = False
    losses: int = 0
    last_loss: Error | None = None


class _Stopped(BaseException):
    """Unwinds a thread whose batch is over."""


class Conveyor:
    def __init__(
        self,
        task: Task,
        jobs: Sequence[FileJob],
        read: Callable[[Path], Any],
        workers: Sequence[FileWorker],
        listener: Listener,
    ) -> None:
        self._task, self._read, self._workers, self._listener = task, read, workers, listener
        self._helpers = min(thread_count(), len(jobs))
        self._savers = self._helpers if any(job.target for job in jobs) else 1

        self._changed = threading.Condition()  # guards all that follows
        self._unread = deque(_Item(place, job) for place, job in enumerate(jobs))
        self._queue: deque[_Item] = deque()  # being read or read, in the jobs' order
        self._computed: deque[tuple[_Item, Computed]] = deque()
        self._unsaved: dict[_Item, int] = {}  # the bytes of each result that is not yet on disk
        self._writing = 0
        self._unfinished = len(jobs)
        self._working = set(workers)
        self._reading = 0
        self._largest_read = 0  # bytes
        self._has_read = False
        self._started: FileWorker | None = None  # the first that was prepared
        self._is_over = False
        self._fatal: BaseException | None = None

    def run(self) -> None:
        """Runs the batch until every job has an outcome. However it ends, no file is left half written."""
        lanes = [partial(self._work, worker) for worker in self._workers for _ in range(worker.lanes)]
        threads = []
        try:
            for _ in range(self._helpers):
                self._start(self._read_all)
            for _ in range(self._savers):
                self._start(self._save_all)
            with suppress(_Stopped):
                if len(lanes) == 1:
                    lanes[0]()  # on this thread, where Ctrl-C reaches the device's work
                else:
                    threads = [self._start(lane) for lane in lanes]
                with self._changed:
                    self._wait(lambda: not self._unfinished)
        finally:
            self.stop()
        for worker in self._workers:
            worker.close()
        for thread in threads:
            while thread.is_alive():
                thread.join(_WAKE_SECONDS)
        if self._fatal:
            raise self._fatal

    def _start(self, phase: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                phase()
            except _Stopped:
                pass
            except BaseException as error:
                self.stop(error)

        thread = threading.Thread(target=guarded, name="convolt-batch", daemon=True)
        thread.start()
        return thread

    def stop(self, fatal: BaseException | None = None) -> None:
        """Ends the batch, from any thread. Once it returns, no file is half written or will be begun."""
        with self._changed:
            if not self._is_over:
                self._is_over, self._fatal = True, fatal
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._writing)

    def _wait(self, is_met: Callable[[], object]) -> None:
        """Waits for a condition, with the lock held.

        It also wakes the other threads, as the caller is about to change what they may be waiting for.
        """
        while not self._changed.wait_for(lambda: self._is_over or is_met(), _WAKE_SECONDS):
            pass
        self._check()
        self._changed.notify_all()

    def _check(self) -> None:
        if self._is_over:
            raise _Stopped

    def _finish(self, item: _Item, **facts: Any) -> None:
        item.data = None
        self._check()
        self._listener.finished(Outcome(item.place, item.job, **facts))
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    # Reading

    def _read_all(self) -> None:
        while True:
            with self._changed:
                self._wait(lambda: self._unread and self._may_read())
                item = self._unread.popleft()
                self._queue.append(item)
                self._reading += 1
            error = None
            try:
                item.data = self._reduced(self._read(item.job.source))
            except Exception as raised:
                error = as_error(raised)
            with self._changed:
                self._changed.notify_all()
                item.is_read, self._reading = True, self._reading - 1
                if error is None or item not in self._queue:  # it leaves when the last worker retires
                    continue
                self._queue.remove(item)
            self._finish(item, error=error)

    def _may_read(self) -> bool:
        fitting = MAX_UNCOMPUTED_BYTES // self._largest_read if self._largest_read else 0
        readers = min(max(fitting, FEW_FILES * len(self._workers)), self._helpers)
        # Files that are computed in batches are small once they are reduced.
        waiting = sum(2 * worker.batch - 1 for worker in self._workers) - 1
        return self._reading < readers and len(self._queue) < readers + waiting

    def _reduced(self, data: Any) -> Any:
        with self._changed:
            self._has_read, self._largest_read = True, max(self._largest_read, _size(data))
            self._changed.notify_all()
            self._wait(lambda: self._started)
            assert self._started
        return self._started.reduce(data)

    # Computing

    def _work(self, worker: FileWorker) -> None:
        while True:
            with self._changed:
                # First, so that a mistyped name costs no download of a model.
                self._wait(lambda: self._has_work(worker) or not self._unfinished)
                if not self._unfinished:
                    return
            try:
                started = worker.prepare()
            except DeviceError as error:
                self._retire(worker, error)
                return
            self._check()
            if started:
                self._listener.notice(started)
            with self._changed:
                self._started = self._started or worker
                self._changed.notify_all()
                if not self._has_work(worker):
                    continue
                items = [self._queue.popleft() for _ in range(min(worker.batch, len(self._queue)))]
            if worker.batch > 1:
                self._compute_batch(worker, items)
            else:
                self._compute(worker, *items)

    def _has_work(self, worker: FileWorker) -> bool:
        """Says whether the worker's next files are read, or the readers are waiting for a first worker."""
        if not self._started:
            return self._has_read
        wanted = min(worker.batch, len(self._queue) + len(self._unread))
        return 0 < wanted <= len(self._queue) and all(item.is_read for item in islice(self._queue, wanted))

    def _compute_batch(self, worker: FileWorker, items: list[_Item]) -> None:
        try:
            results = worker.process_batch([item.data for item in items])
        except Exception as raised:
            worker.batch = 1  # which needs less memory, and shows whose fault it is
            if is_loss(raised):
                self._fail(worker, items.pop(0), as_error(raised))
            self._put_back(*items)
            return
        for item, computed in zip(items, results, strict=True):
            self._hand_on(item, computed)

    def _compute(self, worker: FileWorker, item: _Item) -> None:
        def progress(done: int, total: int) -> None:
            self._check()
            self._listener.stepped(item.job, done, total)

        try:
            computed = worker.process(item.job, item.data, progress, is_retry=item.losses > 0)
        except UnpreparedError:
            self._put_back(item)
            return
        except Exception as raised:
            self._fail(worker, item, as_error(raised))
            return
        self._hand_on(item, computed)

    def _hand_on(self, item: _Item, computed: Computed) -> None:
        item.data = None
        size = 0 if computed.result is None else _size(computed.result)
        with self._changed:
            self._wait(lambda: not self._unsaved or self._has_room_for(size))
            self._unsaved[item] = size
            self._computed.append((item, computed))

    def _has_room_for(self, size: int) -> bool:
        return len(self._unsaved) < self._helpers and sum(self._unsaved.values()) + size <= MAX_UNSAVED_BYTES

    def _fail(self, worker: FileWorker, item: _Item, error: Error) -> None:
        self._check()
        item.losses += is_loss(error)
        if not is_loss(error) or worker.attempts == 1:
            self._finish(item, error=error)
        elif item.losses == worker.attempts:
            self._finish(item, error=DeviceError(f"given up after {item.losses} tries: {error}"))
        else:
            self._listener.notice(f"trying {item.job.source} again: {error}")
            item.last_loss = error
            self._put_back(item)

    def _put_back(self, *items: _Item) -> None:
        with self._changed:
            self._queue.extendleft(reversed(items))
            self._changed.notify_all()
        self._abandon_if_alone()

    def _retire(self, worker: FileWorker, error: DeviceError) -> None:
        with self._changed:
            self._check()
            if worker not in self._working:  # through another of its lanes
                return
            self._working.remove(worker)
            if not self._working and not self._started:
                raise error
            others_go_on = bool(self._working)
        if others_go_on:
            self._listener.notice(f"going on without {worker.name}: {error}")
        self._abandon_if_alone()

    def _abandon_if_alone(self) -> None:
        with self._changed:
            if self._working:
                return
            items = [*self._queue, *self._unread]
            self._queue.clear()
            self._unread.clear()
        for item in items:
            self._finish(item, error=item.last_loss, was_tried=item.last_loss is not None)

    # Saving

    def _save_all(self) -> None:
        while True:
            self._save_next()

    def _save_next(self) -> None:
        with self._changed:
            self._wait(lambda: self._computed)
            item, (result, profile, verdict) = self._computed.popleft()
        lines = error = None
        try:
            encoded = self._task.encode(result, item.job)
            if isinstance(encoded, list):
                lines = encoded
            elif encoded is not None:
                assert item.job.target is not None
                self._write(encoded, item.job.target)
        except Exception as raised:
            error = as_error(raised)
        self._finish(item, lines=lines, profile=profile, verdict=verdict, error=error)
        with self._changed:
            del self._unsaved[item]
            self._changed.notify_all()

    def _write(self, contents: bytes, target: Path) -> None:
        with self._changed:
            self._check()
            self._writing += 1
        try:
            prepare_folder(target.parent)
            with atomic_file(target) as file:
                for start in range(0, len(contents), _WRITE_BYTES):
                    self._check()
                    file.write(contents[start : start + _WRITE_BYTES])
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()


def _size(value: Any) -> int:
    """Estimates how many bytes a result or a file's data takes."""
    if isinstance(value, list | bytes):
        return len(value)
    if isinstance(value, tuple):
        return sum(map(_size, value))
    if hasattr(value, "getbands"):  # Pillow's image
        return int(4 * value.width * value.height)
    return int(getattr(getattr(value, "colour", value), "nbytes", 0))
