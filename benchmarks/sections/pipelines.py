"""Compiles the pipelines of many graphs at once, as a network does. A sweep would take them one by one."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from convolt.backends.base import Place, Precision
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.launch import GpuLaunch
from convolt.graph.node import Graph
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.graphs import case_graph
from convolt.runtime.plan import plan_graph
from sections.devices import Gpu


class Loaded(NamedTuple):
    pipelines: int
    seconds: float


def graph_of(case: Case) -> Graph:
    return case_graph(case, {each.name: each.zeros() for each in case.allocations() if each.use == "weight"})


def load_cases(gpu: Gpu, precision: Precision, cases: Sequence[Case], prefix: str = "") -> Loaded:
    device = gpu()
    launches = [launch for case in cases for launch in launches_of(graph_of(case), device, precision)]
    return load(device, launches, prefix)


def launches_of(graph: Graph, device: GpuDevice, precision: Precision) -> list[GpuLaunch]:
    steps = plan_graph(graph, device, precision).placement.steps
    return [launch for placed in steps for launch in placed.launches if isinstance(launch, GpuLaunch)]


def load(device: GpuDevice, launches: Sequence[GpuLaunch], prefix: str = "") -> Loaded:
    """Times the loading of the launches' pipelines, for kernels whose names start with `prefix`.

    It records one launch for each pipeline, and runs none.
    """
    distinct = {
        (launch.variant, *(launch.constants.get(name, 0) for name in launch.variant.constants)): launch
        for launch in launches
        if launch.kernel.startswith(prefix)
    }
    anywhere = Place(device.allocate(256))
    start = time.perf_counter()
    device.record(list(distinct.values()), defaultdict(lambda: anywhere))
    return Loaded(len(distinct), time.perf_counter() - start)
