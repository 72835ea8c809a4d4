"""Joins a Ray cluster, and starts and calls its workers from the driver's side."""

from __future__ import annotations

import functools
import importlib.util
import logging
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from convolt.batch.actor import ModelActor, pack
from convolt.batch.task import FileJob, ModelChoice, Task
from convolt.batch.workers import Computed, Extras, FileWorker, UnpreparedError, is_loss
from convolt.errors import DeviceError, Error, UsageError
from convolt.models.model import Progress
from convolt.notices import notices

CONNECT_SECONDS = 3
JOIN_SECONDS = 30

_MAX_LOSSES_IN_A_ROW = 10  # several files' worth of attempts: then it is the worker that is broken
_PATIENCE_SECONDS = 30  # before saying that the cluster is busy


class Share(NamedTuple):
    """What one worker asks Ray for."""

    resource: str  # "GPU" or "CPU"
    amount: int


def shares(nodes: Sequence[Mapping[str, Any]], device: str) -> list[Share]:
    """Returns a share for each GPU. Without GPUs, each machine gets one share of all its cores."""

    def counts(resource: str) -> list[int]:
        return [int(node["Resources"].get(resource, 0)) for node in nodes if node["Alive"]]

    if device != "cpu" and any(counts("GPU")):
        return [Share("GPU", 1)] * sum(counts("GPU"))
    return [Share("CPU", cores) for cores in sorted(counts("CPU"), reverse=True) if cores]


@contextmanager
def cluster_workers(
    address: str, task: Task, choice: ModelChoice, extras: Extras
) -> Iterator[list[FileWorker]]:
    device = choice.device.strip().lower()
    if device not in ("auto", "all", "cpu"):
        raise UsageError(f"with --ray, -b is auto, all or cpu, not {choice.device!r}")
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray: in convolt's clone, run `pip install '.[ray]'`")
    if address != "auto":
        _knock(address)
    _join(address)
    import ray

    try:
        wanted = shares(ray.nodes(), device)
        if not wanted:
            raise Error(f"the cluster at {address} has no CPU or GPU to offer")
        if wanted[0].resource == "CPU" and device != "cpu":
            notices.warning("convolt: running on CPUs: the cluster has no GPU")
        lock, put = threading.Lock(), functools.cache(lambda: ray.put(pack(choice.source)))

        def load(actor: Any) -> Any:
            with lock:
                return actor.load.remote(task, choice, put(), extras)

        yield [RayWorker(f"worker {number}", share, load) for number, share in enumerate(wanted, 1)]
    except Exception:
        ray.shutdown()
        raise
    ray.shutdown()  # but not after Ctrl-C: it takes time, and the cluster ends a vanished driver's workers


def _knock(address: str) -> None:
    """Fails quickly if nothing listens at the address, where Ray would go on trying for minutes."""
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"cannot reach a Ray cluster at {address}: {reason}") from error


def _join(address: str) -> None:
    """Connects to the cluster on a thread, since Ray heeds neither Ctrl-C nor a deadline meanwhile."""
    import ray

    # Ray prints a page on stdout, among our results, for each worker that dies. No option turns that off.
    ray._private.worker.print_to_stdstream = lambda *_, **__: None
    joined: Future[object] = Future()

    def join() -> None:
        try:
            joined.set_result(ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False))
        except Exception as error:
            joined.set_exception(error)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        thread = threading.Thread(target=join, daemon=True)
        thread.start()
        deadline = time.monotonic() + JOIN_SECONDS
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(0.1)
    if not joined.done():
        raise Error(f"{address} did not answer as a Ray cluster within {JOIN_SECONDS} seconds")
    if error := joined.exception():
        raise Error(f"cannot join the Ray cluster at {address}: {_lines(error)[0]}") from error


class RayWorker(FileWorker):
    """Computes files on a Ray actor, which is started anew when it dies or loses its device."""

    lanes = 2
    attempts = 3

    def __init__(self, name: str, share: Share, load: Callable[[Any], Any]) -> None:
        self.name = name
        self._share, self._load = share, load
        self._actor: Any = None
        self._losses_in_a_row = 0
        self._failure: DeviceError | None = None
        self._is_closed = False
        self._starting, self._queueing = threading.Lock(), threading.Lock()
        self._free_lanes = threading.Semaphore(self.lanes)

    def prepare(self) -> str | None:
        with self._starting:
            if self._actor is not None:
                return None
            if self._failure is None and self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
                self._failure = DeviceError(f"it was lost {self._losses_in_a_row} times in a row")
            if self._failure is None:
                try:
                    return self._start()
                except DeviceError as error:
                    self._failure = error
            raise self._failure

    def _start(self) -> str:
        import ray

        resource, amount = self._share
        options = {"num_cpus": 0, f"num_{resource.lower()}s": amount, "max_concurrency": self.lanes}
        for attempt in range(1, self.attempts + 1):
            actor = ray.remote(ModelActor).options(**options).remote()
            try:
                description: str = self._await_start(self._load(actor))
            except Error as error:
                ray.kill(actor)
                if not isinstance(error, _Died) or attempt == self.attempts:
                    raise
            else:
                break
        self._actor = actor
        return description

    def _await_start(self, answer: Any) -> Any:
        import ray

        patient_until = time.monotonic() + _PATIENCE_SECONDS
        while not ray.wait([answer], timeout=0.25)[0]:
            if self._is_closed:
                raise DeviceError("it is no longer needed")
            resource, amount = self._share
            if not any(
                node["Alive"] and node["Resources"].get(resource, 0) >= amount for node in ray.nodes()
            ):
                raise DeviceError(f"no machine with {amount} {resource} is left in the cluster")
            if time.monotonic() > patient_until:
                notices.warning("convolt: %s is waiting for %d %s to be free", self.name, amount, resource)
                patient_until = float("inf")
        return self._get(answer)

    def process(self, job: FileJob, data: Any, progress: Progress, is_retry: bool) -> Computed:
        # A file that was in hand at a loss runs alone, so that only a guilty one is blamed again.
        with ExitStack() as held:
            with self._queueing:
                for _ in range(self.lanes if is_retry else 1):
                    held.enter_context(self._free_lanes)
            if (actor := self._actor) is None:
                raise UnpreparedError  # there may never be room for another, so the file must not wait here
            try:
                computed: Computed = self._get(actor.process.remote(job, data))
            except DeviceError as error:
                if is_loss(error):
                    self._discard(actor)
                raise
            self._losses_in_a_row = 0
            return computed

    def _get(self, answer: Any) -> Any:
        import ray

        try:
            value = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            raise Error(f"{self.name} may lack this version of convolt: {_lines(error)[-1]}") from error
        except ray.exceptions.RayError as error:
            detail = f": {_lines(error)[-1]}" if getattr(error, "actor_init_failed", False) else ""
            raise _Died(f"{self.name} died{detail}") from error
        if isinstance(value, Error):
            raise value
        return value

    def _discard(self, actor: Any) -> None:
        import ray

        if self._actor is actor:
            self._actor = None
            self._losses_in_a_row += 1
        with suppress(ray.exceptions.RayError):
            ray.kill(actor)

    def close(self) -> None:
        self._is_closed = True
        self._failure = DeviceError("it is no longer needed")
        if (actor := self._actor) is not None:
            self._discard(actor)


class _Died(DeviceError):
    """An actor's process has ended, or its machine is gone."""


def _lines(error: BaseException) -> list[str]:
    return str(error).strip().splitlines() or [type(error).__name__]
