"""Holds the settings that every section is given, and the processes that it works in."""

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
    released: Path | None = None  # the folder `src` of the released convolt
    graphs: Path | None = None  # a folder of recorded ggml graphs

    @property
    def timeout(self) -> int:
        """The seconds before a call counts as hung.

        A CPU gets far longer: on two cores, a peer takes half a minute for one run of the largest case.
        """
        return 30 * TIMEOUT_SECONDS if self.device.kind == "cpu" else TIMEOUT_SECONDS

    @property
    def precision(self) -> Precision:
        return "f32" if self.device.kind == "cpu" else "f16"


# Yields each row as it is measured, and adds to the stored result whatever holds for all of them.
Section = Callable[[Run, Stored], Iterator[Row]]


def in_new_process(
    function: Callable[..., Returned], *arguments: Any, timeout: int = TIMEOUT_SECONDS
) -> Returned:
    """Calls a function in a new process, so that no device stays open here and a crash costs one call.

    The driver also remembers nothing from earlier calls.
    """
    with contextlib.closing(WorkerProcess(timeout)) as worker:
        return worker.call(function, *arguments)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets environment variables for the processes that are started inside the context."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def only_cache(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which compiled pipelines are cached in this folder, and not by the driver too."""
    drivers = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
    return environment(CONVOLT_CACHE_DIR=str(folder), **drivers)
