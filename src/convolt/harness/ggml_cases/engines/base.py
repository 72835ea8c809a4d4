"""Defines an engine, which runs cases on one of our devices, one of ggml's, or PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from convolt.backends.base import Device, DeviceInfo, Precision
from convolt.harness.ggml_cases.accuracy import CaseProblem, Verdict
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.references import Array
from convolt.harness.timing import Repeater


@dataclass(frozen=True)
class EngineTarget:
    """Names an engine, so that a worker process can open it."""

    library: Literal["convolt", "ggml", "torch"]
    # A name; for convolt, also a `Device` class; for a peer, the device of ours whose hardware it is to use.
    device: str | Callable[[], Device] | DeviceInfo
    ggml_folder: Path | None = None


class Description(NamedTuple):
    device: DeviceInfo
    versions: Mapping[str, str]
    precisions: Sequence[Precision | None]  # None where the library chooses for itself


class Output(NamedTuple):
    values: Array  # decoded, in the shape of the case's result
    stray_writes: Sequence[str] = ()


class Engine(ABC):
    description: Description

    @abstractmethod
    def select(self, case: Case, precision: Precision | None) -> str:
        """Names the kernels that would run, if known, or raises `UnsupportedError`. It runs nothing."""

    @abstractmethod
    def prepare(self, problem: CaseProblem, precision: Precision | None) -> tuple[Output, Repeater]:
        """Runs the case once, and leaves the operands on the device for timing."""

    def run(self, problem: CaseProblem, precision: Precision | None) -> Output:
        """Runs the case once. An engine that can will poison the output first and watch for stray writes."""
        return self.prepare(problem, precision)[0]

    def judge(self, problem: CaseProblem, values: Array, precision: Precision | None) -> Verdict:
        if precision is None:
            return problem.judge(values, problem.case.limits.ggml, may_round=True)
        return problem.judge(values, getattr(problem.case.limits, precision), may_round=precision == "f16")
