"""Runs cases in worker processes, and yields their results in order."""

from __future__ import annotations

import queue
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from convolt.backends.base import Precision
from convolt.cores import thread_count
from convolt.errors import Error
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.engines.base import EngineTarget
from convolt.harness.ggml_cases.jobs import CaseJob, describe
from convolt.harness.ggml_cases.results import Mode, Result
from convolt.harness.worker import START_SECONDS, WorkerProcess
from convolt.notices import notices

MAX_DEFAULT_WORKERS = 12
CASES_PER_WORKER = 24  # fewer are not worth a process
BATCH_CASES = 16

PeerName = Literal["ggml", "torch"]


@dataclass(frozen=True)
class SweepSettings:
    mode: Mode
    target: EngineTarget
    precision: Precision | None = None
    seed: int = 0
    workers: int | None = None
    timeout: float = 300
    dump: Path | None = None
    peers: Sequence[PeerName] = ()


class CaseSweep:
    """A run over many cases. Entering its context opens the device and the peers in a worker."""

    def __init__(self, settings: SweepSettings, cases: Sequence[Case]) -> None:
        self.settings = settings
        self.cases = cases
        count = _worker_count(settings, len(cases))
        threads = max(thread_count() // count, 1) if count > 1 else None
        self._workers = [WorkerProcess(settings.timeout, threads) for _ in range(count)]
        self._stopping = False

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:
            self._interrupt()
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(WorkerProcess.close, self._workers))

    def _open(self) -> None:
        settings, worker = self.settings, self._workers[0]
        self.device, versions, offered = worker.call(describe, settings.target, grace=START_SECONDS)
        self.versions = dict(versions)
        self.precisions = offered
        if None not in offered and (settings.precision or settings.mode == "perf"):
            self.precisions = [settings.precision or ("f16" if self.device.matrix_size else "f32")]
        target = settings.target
        if target.device == "auto":  # chosen, and announced, once
            target = replace(target, device=self.device.name)
        self._job = CaseJob(target, self.precisions, settings.seed, settings.dump)

        self._peers: dict[str, CaseJob] = {}
        for name in settings.peers:
            peer = EngineTarget(name, self.device, target.ggml_folder)
            try:
                self.versions |= worker.call(describe, peer, grace=START_SECONDS).versions
                self._peers[name] = CaseJob(peer, [None], settings.seed, settings.dump, is_peer=True)
            except Error as error:
                notices.warning("convolt: going on without %s: %s", name, error)

    def results(self) -> Generator[tuple[Case, Result], None, None]:
        batches: queue.SimpleQueue[Sequence[int]] = queue.SimpleQueue()
        for batch in self._batches() + [[]] * len(self._workers):
            batches.put(batch)
        finished: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

        def drive(worker: WorkerProcess) -> None:
            try:
                while batch := batches.get():
                    for index in batch:
                        if not self._stopping:
                            finished.put((index, self._result(worker, self.cases[index])))
            except BaseException as error:
                finished.put(error)

        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                for worker in self._workers:
                    threads.submit(drive, worker)
                ready: dict[int, Result] = {}
                for index, case in enumerate(self.cases):
                    while index not in ready:
                        item = finished.get()
                        if isinstance(item, BaseException):
                            raise item
                        ready[item[0]] = item[1]
                    yield case, ready.pop(index)
            except BaseException:
                self._interrupt()
                raise

    def _interrupt(self) -> None:
        self._stopping = True
        for worker in self._workers:
            worker.interrupt()

    def _batches(self) -> list[Sequence[int]]:
        """Groups the cases' indices by the pipelines that they share, so that few workers compile each."""
        if len(self._workers) == 1:
            return [range(len(self.cases))]
        groups: Mapping[Hashable, list[int]] = defaultdict(list)
        for index, case in enumerate(self.cases):
            groups[case.pipeline_key].append(index)
        batches = [
            group[at : at + BATCH_CASES]
            for group in groups.values()
            for at in range(0, len(group), BATCH_CASES)
        ]
        return [*sorted(batches)]

    def _result(self, worker: WorkerProcess, case: Case) -> Result:
        result = self._attempt(worker, self._job, case)
        if result.status != "ok":
            return result
        return replace(
            result, peers={name: self._attempt(worker, job, case) for name, job in self._peers.items()}
        )

    def _attempt(self, worker: WorkerProcess, job: CaseJob, case: Case) -> Result:
        if self._stopping:
            return Result("crashed", "interrupted")
        work: Callable[[Case], Result] = getattr(job, self.settings.mode)
        try:
            if not worker.is_running:  # starting up is not charged to the case's time limit
                worker.call(describe, job.target, grace=START_SECONDS)
            return worker.call(work, case)
        except Error as error:
            return Result("crashed", f"{error} (seed {job.seed})")


def _worker_count(settings: SweepSettings, cases: int) -> int:
    if settings.mode == "perf":
        return 1
    if settings.workers or settings.mode == "support":
        return max(min(settings.workers or 1, cases), 1)
    return max(min(thread_count() * 3 // 4, MAX_DEFAULT_WORKERS, cases // CASES_PER_WORKER), 1)
