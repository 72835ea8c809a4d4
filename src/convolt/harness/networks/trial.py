"""Takes one network through its checks and timings. Whatever befalls a worker ends up in the result."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convolt.backends.base import DeviceInfo, Precision
from convolt.errors import Error, UnsupportedError
from convolt.harness.networks import pytorch
from convolt.harness.networks.catalogue import Network
from convolt.harness.networks.ours import TimedCall
from convolt.harness.networks.results import NetworkResult, PeerResult
from convolt.harness.reporting import Status
from convolt.harness.worker import Crash, WorkerProcess


class TrialPlan(NamedTuple):
    """The settings that every network of a run shares."""

    device: DeviceInfo
    timed: Precision
    checked: Sequence[Precision]  # while preparing, which also compiles their pipelines
    small: bool
    with_peers: bool
    with_profile: bool
    timeout: float


class Trial:
    """The checks and timings of one network.

    `prepare` may run beside that of other trials, but `time` needs the machine to itself.
    """

    def __init__(self, network: Network, plan: TrialPlan) -> None:
        self.network, self._plan = network, plan
        self.result = NetworkResult(network.name)
        self._folder = tempfile.TemporaryDirectory(prefix="convolt-network-", ignore_cleanup_errors=True)
        self._torch = WorkerProcess(plan.timeout)
        self._ours: WorkerProcess | None = None
        self._prepared: pytorch.Prepared | None = None  # None: there is nothing to time
        self._stopping = threading.Event()

    def prepare(self, threads: int) -> None:
        plan, result, prepared = self._plan, self.result, None
        if missing := self.network.missing():
            return result.fail("unsupported", missing)
        with self._reporting("the reference"):
            where = Path(self._folder.name)
            prepared = self._torch.call(
                pytorch.prepare, self.network, plan.small, where, plan.device, threads
            )
        if prepared is None:
            return None
        result.size, result.versions = prepared.subject.size, prepared.versions
        if not plan.with_peers:
            self._torch.interrupt()
        wrong = set(plan.checked)
        for precision in plan.checked:
            with self._reporting(f"at {precision}"), self._new_worker(threads) as worker:
                error = worker.call(TimedCall(prepared.subject, plan.device.name, precision).error)
                wrong -= {precision} if result.accepts(precision, error) else set()
        self._prepared = None if plan.timed in wrong else prepared
        return None

    def time(self) -> None:
        if self._prepared is None:
            return
        plan, result, subject = self._plan, self.result, self._prepared.subject
        task = TimedCall(subject, plan.device.name, plan.timed)
        with self._reporting(f"timing at {plan.timed}"), self._new_worker() as worker:
            start = time.perf_counter()
            worker.call(task.first_result)
            seconds = time.perf_counter() - start
            if result.accepts(plan.timed, worker.call(task.error)):
                result.first_result_seconds = seconds
                result.times = worker.call(task.times)
                result.counts = worker.call(task.counts)
                result.profile = worker.call(task.profile) if plan.with_profile else None
        for name in self._prepared.peers if plan.with_peers and result.times else ():
            try:
                result.peers[name] = self._torch.call(pytorch.time_peer, name, subject, plan.device)
            except Error as error:
                result.peers[name] = PeerResult(_status_of(error), str(error))

    def interrupt(self) -> None:
        """Kills the trial's workers. Any thread may call it."""
        self._stopping.set()
        for worker in filter(None, (self._torch, self._ours)):
            worker.interrupt()

    def close(self) -> None:
        self._torch.interrupt()  # PyTorch has nothing to save, and is slow to exit
        self._torch.close()
        self._folder.cleanup()

    @contextlib.contextmanager
    def _new_worker(self, threads: int | None = None) -> Iterator[WorkerProcess]:
        if self._stopping.is_set():
            raise Crash("interrupted")
        worker = self._ours = WorkerProcess(self._plan.timeout, threads)
        try:
            yield worker
        except KeyboardInterrupt:
            worker.interrupt()
            raise
        finally:
            worker.close()

    @contextlib.contextmanager
    def _reporting(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.result.fail(_status_of(error), f"{doing}: {error}")


def _status_of(error: Error) -> Status:
    if isinstance(error, UnsupportedError):
        return "unsupported"
    return "fail" if type(error) is Error else "crashed"
