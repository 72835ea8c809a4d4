"""Defines `Profile`, which `Program.profile` returns."""

from __future__ import annotations

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convolt.atomic import atomic_file
from convolt.backends.base import Device, Launch
from convolt.errors import DeviceError, UsageError
from convolt.graph.work import work_of
from convolt.runtime.executable import Argument, Executable
from convolt.runtime.inspection.ceilings import Ceilings, ceilings, warm_up
from convolt.runtime.inspection.explanation import duration, register_table, table, totals, with_reason
from convolt.runtime.inspection.timed_node import Rates, TimedLaunch, TimedNode
from convolt.runtime.inspection.trace_events import trace_of
from convolt.runtime.placement import PlacedStep

_MOST_PASSES = 5
_PASSES_SECONDS = 0.5  # no further pass starts after this
_FIGURES = ("time", "share", "TFLOPS", "GB/s", "roofline")


class _Run(NamedTuple):
    nodes: Sequence[TimedNode]
    notes: Sequence[str]  # totals, memory, compile time and ceilings


class Profile:
    """Each node's time when run by itself, against the device's ceilings. `str` gives the tables."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        self._runs = runs

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that ui.perfetto.dev opens: a track for each device, and a slice for each node."""
        if not isinstance(path, str | os.PathLike) or not Path(path).name:
            raise UsageError(f"a trace needs the name of a file, not {path!r:.60}")
        nodes = [node for run in self._runs for node in run.nodes]
        trace = trace_of(nodes, [note for run in self._runs for note in run.notes])
        with atomic_file(Path(os.path.expanduser(path))) as file:  # noqa: PTH111
            file.write(json.dumps(trace, allow_nan=False).encode())

    def __add__(self, other: Profile) -> Profile:
        """Joins two profiles, as if one run had followed the other."""
        return Profile([*self._runs, *other._runs])

    def __str__(self) -> str:
        return "\n\n".join("\n".join(_lines(run)) for run in self._runs)


def profile_run(executable: Executable, arguments: Sequence[Argument], compile_seconds: float) -> Profile:
    placement = executable.placement
    limits: dict[Device, Ceilings] = {}
    notes = [f"compile time: {duration(compile_seconds)}, once for this shape and in none of these times"]
    for device in dict.fromkeys(placed.device for placed in placement.steps):
        try:
            flops, nbytes = limits[device] = ceilings(device, placement.precision)
        except DeviceError as error:  # such as too little free memory; the times are still of use
            notes.append(f"no ceilings on {device.info.name}: {error}")
        else:
            rates = f"{_figure(flops / 1e12)} TFLOPS, {_figure(nbytes / 1e9)} GB/s"
            notes.append(f"ceilings on {device.info.name}: {rates}")
    seconds = _median_seconds(executable, arguments)
    nodes = [_timed(placed, seconds, limits.get(placed.device)) for placed in placement.steps]
    return Profile([_Run(nodes, totals(placement, executable.schedule, sum(seconds.values())) + notes)])


def _median_seconds(executable: Executable, arguments: Sequence[Argument]) -> dict[Launch, float]:
    warm_up(executable.placement.device, lambda: executable.run(arguments, keep=True))
    start = time.perf_counter()
    passes = [executable.profile(arguments)]
    while len(passes) < _MOST_PASSES and time.perf_counter() - start < _PASSES_SECONDS:
        passes.append(executable.profile(arguments))
    return {launch: statistics.median(each[launch] for each in passes) for launch in passes[0]}


def _timed(placed: PlacedStep, seconds: dict[Launch, float], limits: Ceilings | None) -> TimedNode:
    step, work = placed.step, work_of(placed.step)
    return TimedNode(
        label=step.label,
        inputs=tuple(map(repr, step.inputs)),
        result=repr(step.output),
        device=placed.device.info.name,
        fallback=placed.reason,
        launches=tuple(
            TimedLaunch(each.kernel, seconds[each], placed.device.register_use(each))
            for each in placed.launches
            if each in seconds
        ),
        work=work,
        floor=limits.floor(work) if limits else None,
    )


def _lines(run: _Run) -> Iterator[str]:
    total = sum(node.seconds for node in run.nodes)

    def figures(*nodes: TimedNode) -> list[str]:
        seconds, (tflops, gigabytes, roofline) = sum(node.seconds for node in nodes), Rates.of(*nodes)
        share = seconds / total if total else None
        return [duration(seconds), _percent(share), _figure(tflops), _figure(gigabytes), _percent(roofline)]

    rows = [
        [node.label, node.result, node.device, *figures(node), with_reason(node.kernels, node.fallback)]
        for node in run.nodes
    ]
    yield from table(["node", "result", "device", *_FIGURES, "kernel"], rows, _FIGURES)

    alike: dict[tuple[str, str], list[TimedNode]] = defaultdict(list)
    for node in run.nodes:
        alike[node.kernels, node.device].append(node)
    groups = sorted(alike.items(), key=lambda group: -sum(node.seconds for node in group[1]))
    rows = [[*key, str(len(nodes)), *figures(*nodes)] for key, nodes in [*groups, (("all", ""), run.nodes)]]
    yield ""
    yield from table(["kernel", "device", "nodes", *_FIGURES], rows, ("nodes", *_FIGURES))
    yield ""
    uses = [(launch.kernel, launch.register_use) for node in run.nodes for launch in node.launches]
    if lines := list(register_table(uses)):
        yield from [*lines, ""]
    yield from run.notes


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _figure(value: float | None) -> str:
    """Formats a figure with three digits or more if it matters, and never with an exponent."""
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"
