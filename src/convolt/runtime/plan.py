"""The way into the compiler, for every front end: a graph in, a plan out, bind, run.

plan = plan_graph(graph, device, precision)
executable = Workspace(device).bind(key, plan)
results = executable.run(arrays)
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convolt.backends.base import Device, Precision
from convolt.formats.quantized import Quantized
from convolt.graph.definitions.leaves import Constant
from convolt.graph.folding import fold_constants
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Graph
from convolt.runtime.constants import Constants
from convolt.runtime.devices import open_device
from convolt.runtime.executable import Executable, constants_on
from convolt.runtime.placement import Placement, place
from convolt.runtime.schedule import Schedule, schedule


class Footprint(NamedTuple):
    """The bytes that one call needs on its device."""

    constants: int
    working: int  # which first serves to pack the constants
    arguments: int  # that are `DeviceArray`s
    results: int  # likewise

    @property
    def nbytes(self) -> int:
        return sum(self)


class Plan:
    """How a graph will run: its launches, and the memory that they need. Nothing is allocated yet.

    A plan can be bound once, as it then lets go of the constants on the host.
    """

    def __init__(self, placement: Placement, host_bytes: Sequence[HostBytes]) -> None:
        self.placement = placement
        self.host_bytes = host_bytes  # of the constants in the graph as it was given

    @functools.cached_property
    def schedule(self) -> Schedule:
        return schedule(self.placement)

    @functools.cached_property
    def constants(self) -> Constants:
        """The constants that the chosen device needs."""
        return constants_on(self.placement.device, self.schedule)

    def footprint(self, argument_bytes: int = 0, keep: bool = False) -> Footprint:
        """What a call needs whose arguments have so many bytes on the device, and whose results may stay."""
        working = max(sum(self.schedule.arena_sizes(self.placement.device)), self.constants.scratch_bytes)
        return Footprint(self.constants.nbytes, working, argument_bytes, self.placement.result_bytes * keep)

    def release_host_bytes(self) -> None:
        """Says that the devices hold the constants, so that a model is not held twice."""
        for data in self.host_bytes:
            data.release()
        self.host_bytes = ()
        for storage in self.placement.constant_data():
            storage.data = None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many objects and no garbage cycles, and looking for those would double its time."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@collector_paused()
def plan_graph(
    graph: Graph,
    device: Device,
    precision: Precision,
    fallback: Device | None = None,
    familiar: Set[str] = frozenset(),
    will_run: bool = True,
) -> Plan:
    """Folds and fuses the graph, and selects its launches, leaning towards the `familiar` choices.

    A node that `device` declines goes to `fallback`. If there is none, this raises `Declined`.
    If the plan `will_run`, the device may compile its kernels, and have those that spill replaced.
    """
    host_bytes = [node.op.data for node in graph.nodes() if isinstance(node.op, Constant)]
    graph = fold_constants(graph, _evaluate)
    while True:
        placement = place(graph, device, precision, fallback, familiar)
        own = (each for placed in placement.steps if placed.device is device for each in placed.launches)
        if not will_run or device.approves(own):
            return Plan(placement, host_bytes)


def _evaluate(graph: Graph) -> list[NDArray[Any]]:
    results = Executable(place(graph, open_device("cpu"), "f32")).run([])
    return [result.data if isinstance(result, Quantized) else result for result in results]
