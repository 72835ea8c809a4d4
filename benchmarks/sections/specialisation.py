"""Times the convolution kernels against their twin, which reads its geometry at run time."""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import twin
from stored import Row, Stored

import convolt
from convolt.backends.base import Precision
from convolt.errors import Error
from convolt.formats.dtypes import F32
from convolt.graph.definitions.convolution import Conv
from convolt.graph.node import Graph
from convolt.graph.step import Step
from convolt.graph.trace import TensorType, trace
from convolt.harness.ggml_cases.accuracy import compare
from convolt.harness.timing import measure
from convolt.models.model import network_of
from convolt.runtime.compiled_function import CompiledFunction
from convolt.runtime.inspection.measure import Stopwatch
from convolt.runtime.plan import plan_graph
from sections.devices import Gpu, TwinGpu
from sections.pipelines import Loaded, launches_of, load, load_cases
from sections.run import Run, in_new_process, only_cache
from sections.seeded_resnet import write_resnet
from sections.single_ops import built_in
from sections.sweeps import sized, timed

NETWORK_LIMIT = 1e-4  # the NMSE of the logits, against the CPU's
PROFILES = 25
_WHOLE: Row = {"part": "network", "case": "ResNet-50"}


def against_twin(run: Run, result: Stored) -> Iterator[Row]:
    twin.build()
    result["loads"] = []
    sides = {"convolt": Gpu(run.device.name), "twin": TwinGpu(run.device.name)}
    cases, rows = sized(run, built_in("CONV_2D")), {}
    with tempfile.TemporaryDirectory() as scratch:
        resnet = run.precision, write_resnet(Path(scratch, "resnet"), run.small), 64 if run.small else 224
        for side, gpu in sides.items():
            with only_cache(Path(scratch, side, "network")):
                result["loads"] += _loads("ResNet-50", side, _load_network, gpu, *resnet)
                try:
                    rows[side] = in_new_process(_time_network, gpu, *resnet)
                except Error as error:
                    rows[side] = [_WHOLE | {"status": "crashed", "reason": str(error)}]
        yield from _paired(rows["convolt"], rows["twin"])

        for side, gpu in sides.items():
            with only_cache(Path(scratch, side, "cases")):
                result["loads"] += _loads("CONV_2D", side, load_cases, gpu, run.precision, cases, twin.PREFIX)
                rows[side] = [row | {"part": "case"} for row in timed(run, result, cases, gpu=gpu)]
        yield from _paired(rows["convolt"], rows["twin"])


def _loads(work: str, side: str, function: Callable[..., Loaded], *arguments: Any) -> list[Row]:
    """Times the loading of pipelines with an empty cache, and again with a full one.

    A failure only costs these rows, as the timing that follows will report it.
    """
    try:
        cold, cached = (in_new_process(function, *arguments) for _ in range(2))
    except Error as error:
        print(f"no load times for {work}, {side}: {error}", file=sys.stderr)
        return []
    seconds = {"cold_seconds": cold.seconds, "cached_seconds": cached.seconds}
    return [{"work": work, "side": side, "pipelines": cold.pipelines, **seconds}]


def _paired(ours: list[Row], twins: list[Row]) -> Iterator[Row]:
    by_case = {row["case"]: row for row in twins}
    for row in ours:
        other = by_case.get(row["case"], {"status": "fail", "reason": "its network gave no right result"})
        if other["status"] != "ok":
            yield row | {"status": other["status"], "reason": f"the twin: {other['reason']}"}
        elif row["status"] != "ok":
            yield row
        else:
            time = other["time_us"]
            yield row | {"peers": {"twin": time}, "ratios": {"twin": time / row["time_us"]}}


def _network(folder: Path, edge: int) -> tuple[Graph, CompiledFunction]:
    model = convolt.load(folder, "cpu")
    assert isinstance(model, convolt.Model)
    on_cpu = network_of(model)
    return trace(on_cpu.function, [TensorType((1, 3, edge, edge), F32)]).graph, on_cpu


def _load_network(gpu: Gpu, precision: Precision, folder: Path, edge: int) -> Loaded:
    device = gpu()
    return load(device, launches_of(_network(folder, edge)[0], device, precision), twin.PREFIX)


def _time_network(gpu: Gpu, precision: Precision, folder: Path, edge: int) -> list[Row]:
    """Times the network by the wall clock, and its convolutions by the GPU's, one row for each shape."""
    graph, on_cpu = _network(folder, edge)
    image = np.random.default_rng(0).standard_normal((1, 3, edge, edge), np.float32)
    placement = plan_graph(graph, gpu(), precision).placement
    stopwatch = Stopwatch(placement, [image])
    verdict = compare(stopwatch.outputs[0], on_cpu(image), NETWORK_LIMIT)
    if verdict.problem:
        return [_WHOLE | {"status": "fail", "reason": verdict.problem}]
    rows = [
        _WHOLE | {"status": "ok", "nmse": verdict.nmse, "time_us": measure(stopwatch.repeated).microseconds}
    ]

    profiles = [stopwatch.executable.profile([image]) for _ in range(PROFILES)]
    layers = defaultdict(list)
    for placed in placement.steps:
        if isinstance(placed.step.op, Conv):
            launches = [launch for launch in placed.launches if not launch.is_setup]
            seconds = statistics.median(sum(each[launch] for launch in launches) for each in profiles)
            layers[_as_case(placed.step)].append(1e6 * seconds)
    for case, times in layers.items():
        layer = {"part": "layer", "case": case, "count": len(times)}
        rows.append(layer | {"status": "ok", "time_us": statistics.mean(times)})
    return rows


def _as_case(step: Step[Any]) -> str:
    x, weight = (",".join(map(str, view.shape[::-1])) for view in step.inputs)
    rows, columns = step.op.stride
    (above, _), (left, _) = step.op.padding
    geometry = f"stride0={columns},stride1={rows},padding0={left},padding1={above}"
    return f"CONV_2D(ne_input=[{x}],ne_kernel=[{weight}],type_kernel=f16,{geometry})"
