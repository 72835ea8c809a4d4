"""Holds what runs in a cluster's worker process, which has none of the driver's files and no network."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from convolt.batch.task import FileJob, ModelChoice, Task, as_error
from convolt.batch.workers import Computed, DeviceWorker, Extras, real_gpus
from convolt.errors import DeviceError, Error, FileError
from convolt.formats.weight_files import is_index, whole_of
from convolt.models.candidates import SETTINGS_FILES, needed_shards
from convolt.models.locating import locate


class PackedModel(NamedTuple):
    weights: str  # the name of the file to load
    files: Mapping[str, bytes]


def pack(source: str) -> PackedModel:
    """Reads a model's weight file and the files beside it that loading needs, to send them to workers."""
    weights = whole_of(locate(source))
    names = [weights.name, *SETTINGS_FILES]
    if is_index(weights.name):
        names += needed_shards(weights)
    if weights.suffix.lower() in (".param", ".bin"):
        names += [weights.stem + suffix for suffix in (".param", ".bin", ".PARAM", ".BIN")]
    paths = map(weights.with_name, dict.fromkeys(names))
    return PackedModel(weights.name, {path.name: read_bytes(path) for path in paths if path.exists()})


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def own_device(gpu_ids: Sequence[int | str]) -> str:
    """Returns the name of the device that Ray gave this worker.

    Ray confines a worker through CUDA_VISIBLE_DEVICES, which Vulkan ignores, so the worker has to pick.
    """
    if not gpu_ids:
        return "cpu"
    gpus, given = real_gpus(), str(gpu_ids[0])
    if given.isdecimal() and int(given) < len(gpus):
        return gpus[int(given)].name
    if not given.isdecimal() and len(gpus) == 1:  # a container that was given one card, by its UUID
        return gpus[0].name
    raise DeviceError(
        f"Ray gave GPU {given} on {socket.gethostname()}, where convolt finds {len(gpus) or 'none'}; "
        "see `convolt devices` there, or use -b cpu"
    )


class ModelActor:
    """The Ray actor that holds a model. Its methods return their errors, so that Ray does not wrap them.

    Two threads call `process`: one decodes or encodes while the other has the device.
    """

    def __init__(self) -> None:
        self._device = threading.Lock()

    def load(self, task: Task, choice: ModelChoice, model: PackedModel, extras: Extras) -> str | Error:
        import ray

        with TemporaryDirectory(prefix="convolt-", ignore_cleanup_errors=True) as folder:
            weights = str(Path(folder, model.weights))
            try:
                for name, contents in model.files.items():
                    Path(folder, name).write_bytes(contents)
                here = replace(choice, source=weights, device=own_device(ray.get_gpu_ids()))
                self._task, self._worker = task, DeviceWorker(task, here, extras)
                return f"{self._worker.prepare()}, in process {os.getpid()} of {socket.gethostname()}"
            except Exception as error:
                return _as_the_user_named_it(error, weights, choice.source)

    def process(self, job: FileJob, contents: bytes) -> Computed | Error:
        with TemporaryDirectory(prefix="convolt-", ignore_cleanup_errors=True) as folder:
            here = job._replace(source=Path(folder, job.source.name))
            try:
                here.source.write_bytes(contents)
                data = self._task.read(here.source)
                with self._device:
                    self._worker.prepare()  # which raises if the other thread has lost the device
                    computed = self._worker.process(here, data, lambda done, total: None, False)
                return computed._replace(result=self._task.encode(computed.result, job))
            except Exception as error:
                return _as_the_user_named_it(error, str(here.source), str(job.source))


def _as_the_user_named_it(raised: Exception, copy: str, original: str) -> Error:
    error = as_error(raised)
    return type(error)(str(error).replace(copy, original))
