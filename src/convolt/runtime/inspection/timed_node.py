"""Holds one row of a profile as plain data, so that a profile keeps no device memory or weights alive."""

from __future__ import annotations

from typing import NamedTuple

from convolt.backends.base import RegisterUse
from convolt.graph.work import Work


class TimedLaunch(NamedTuple):
    kernel: str
    seconds: float
    register_use: RegisterUse | None = None


class TimedNode(NamedTuple):
    label: str
    inputs: tuple[str, ...]
    result: str
    device: str
    fallback: str  # why the chosen device declined it, if it did
    launches: tuple[TimedLaunch, ...]
    work: Work
    floor: float | None  # the roofline's seconds; None if the device's ceilings could not be measured

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    @property
    def kernels(self) -> str:
        return ", ".join(dict.fromkeys(launch.kernel for launch in self.launches))


class Rates(NamedTuple):
    """How fast some nodes ran. Each rate is None where there is no time to divide by."""

    tflops: float | None
    gb_per_second: float | None
    roofline: float | None  # the floor over the time

    @staticmethod
    def of(*nodes: TimedNode) -> Rates:
        seconds, floors = sum(node.seconds for node in nodes), [node.floor for node in nodes]
        if not seconds:
            return Rates(None, None, None)
        return Rates(
            sum(node.work.flops for node in nodes) / seconds / 1e12,
            sum(node.work.nbytes for node in nodes) / seconds / 1e9,
            None if None in floors else sum(filter(None, floors)) / seconds,
        )
