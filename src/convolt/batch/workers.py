"""Defines the workers that hold a model and compute results, and the one for a local device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from convolt.backends.base import DeviceInfo
from convolt.batch.task import FileJob, ModelChoice, Result, Task, describe
from convolt.errors import DeviceError, OutOfMemoryError
from convolt.models.model import Model, Progress
from convolt.runtime.devices import devices
from convolt.runtime.inspection.check import Check, require_gpu
from convolt.runtime.inspection.profile import Profile

_GPU_KINDS = ("discrete", "integrated", "virtual")


class Extras(NamedTuple):
    """What is wanted of each file besides its result."""

    profile: bool = False
    check: bool = False


class Computed(NamedTuple):
    result: Result
    profile: Profile | None
    verdict: str | None = None  # of a check that passed


class UnpreparedError(Exception):
    """The worker was lost after `prepare`, before it began this file. The file is not to blame."""


class FileWorker(ABC):
    name: str
    lanes = 1  # files that it has in hand at a time, each on a thread
    batch = 1  # files that `process_batch` takes at a time
    attempts = 1  # how often a file may be in hand when a worker is lost, before the file is given up

    @abstractmethod
    def prepare(self) -> str | None:
        """Makes the worker ready before each file. If it loaded the model, it says what runs where.

        `DeviceError` retires the worker, and any other error ends the batch.
        """

    @abstractmethod
    def process(self, job: FileJob, data: Any, progress: Progress, is_retry: bool) -> Computed:
        """Computes one file's result.

        An error that `is_loss` is the worker's fault, as is `UnpreparedError`. Any other is the file's.
        """

    def reduce(self, data: Any) -> Any:
        """Applies `Task.reduce` to a file's data, for any worker of the batch, once this one is prepared."""
        return data

    def process_batch(self, data: Sequence[Any]) -> list[Computed]:
        """Computes several files' results at once, if `batch` is over 1."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (most have nothing to do)
        """Stops the worker, so that calls in progress on other threads return soon."""


def is_loss(error: BaseException) -> bool:
    return isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError)


class DeviceWorker(FileWorker):
    """Computes files on one of this machine's devices.

    A device that has failed is not used again: a lost one may report success and give garbage.

    Nor does its file go to another device, which the file might take down too.
    """

    def __init__(self, task: Task, choice: ModelChoice, extras: Extras, files: int = 1) -> None:
        self.name = choice.device
        self._task, self._choice, self._extras, self._files = task, choice, extras, files
        self._model: Model | None = None
        self._loss: DeviceError | None = None

    def prepare(self) -> str | None:
        if self._loss:
            raise self._loss
        if self._model:
            return None
        self._model = self._choice.load_for(self._task)
        self.name = self._model.device
        if self._extras.check:
            require_gpu(self.name)
        if not any(self._extras):  # which are of one file's run
            self.batch = self._task.batch_size(self._model, self._files)
        return describe(self._model)

    def reduce(self, data: Any) -> Any:
        return self._task.reduce(self._model, data)

    def process(self, job: FileJob, data: Any, progress: Progress, is_retry: bool) -> Computed:
        check = Check(self.name) if self._extras.check else None
        with self._noting_loss():
            with check.watching() if check else nullcontext():
                result = self._task.compute(self._model, data, job, progress)
            profile = self._task.profile(self._model, data, job) if self._extras.profile else None
            return Computed(result, profile, check.verdict() if check else None)

    def process_batch(self, data: Sequence[Any]) -> list[Computed]:
        with self._noting_loss():
            return [Computed(each, None) for each in self._task.compute_batch(self._model, data, self.batch)]

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            if is_loss(error):
                self._loss = error
            raise


def real_gpus() -> list[DeviceInfo]:
    """Lists each graphics card once, the discrete ones first. Software drivers do not count."""
    gpus = [info for info in devices() if info.kind in _GPU_KINDS]
    # Twin cards have one description, so only another interface's or driver's can be the same card again.
    first_seen: dict[str, tuple[str, str]] = {}
    distinct = []
    for info in gpus:
        route = (info.name.partition(":")[0], info.driver)
        if first_seen.setdefault(info.description, route) == route:
            distinct.append(info)
    return sorted(distinct, key=lambda info: _GPU_KINDS.index(info.kind))
