"""What every section is given, and the processes that it works in."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stored import Row, Stored

from convolt.backends.base import DeviceInfo, Precision
from convolt.harness.worker import WorkerProcess

Returned = TypeVar("Returned")

TIMEOUT_SECONDS = 120  # for one case or one call


@dataclass(frozen=True)
class Run:
    device: DeviceInfo
    ggml: Path | None
    small: bool
    jobs: int | None = None

    @property
    def timeout(self) -> int:
        """On two cores, a peer takes half a minute for one run of the largest case or network."""
        return 30 * TIMEOUT_SECONDS if self.device.kind == "cpu" else TIMEOUT_SECONDS

    @property
    def precision(self) -> Precision:
        return "f32" if self.device.kind == "cpu" else "f16"


# Yields each row as it is measured, and adds to the stored result whatever holds for all of them.
Section = Callable[[Run, Stored], Iterator[Row]]


def in_new_process(function: Callable[..., Returned], *arguments: Any) -> Returned:
    """So that no device stays open here, a crash costs one call, and a driver remembers nothing."""
    with contextlib.closing(WorkerProcess(TIMEOUT_SECONDS)) as worker:
        return worker.call(function, *arguments)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """For the processes that are started meanwhile."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def only_cache(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Compiled pipelines are kept in this folder, and not by the driver too."""
    drivers = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
    return environment(CONVOLT_CACHE_DIR=str(folder), **drivers)
