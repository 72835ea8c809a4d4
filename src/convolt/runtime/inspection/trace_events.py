"""Writes a profile as Chrome's trace-event JSON, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from convolt.runtime.inspection.timed_node import Rates, TimedNode

TRACE_FORMAT = 1  # of the arguments that we put on the events


def trace_of(nodes: Sequence[TimedNode], notes: Sequence[str]) -> dict[str, Any]:
    """Returns a trace with a track for each device, where nodes lie end to end above their launches."""
    return {
        "traceEvents": list(_events(nodes)),
        "displayTimeUnit": "ns",
        "otherData": {"format": TRACE_FORMAT, "notes": list(notes)},
    }


def _events(nodes: Sequence[TimedNode]) -> Iterator[dict[str, Any]]:
    tracks = {device: number for number, device in enumerate(dict.fromkeys(n.device for n in nodes), 1)}
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "convolt"}}
    for device, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": device}}

    clock = 0.0
    for node in nodes:
        # Perfetto drops a slice that overhangs another by a nanosecond. Eighths of a microsecond are whole
        # nanoseconds and exact as floats, so no reader's rounding can make one do so.
        lengths = [max(round(launch.seconds * 8e6), 1) / 8 for launch in node.launches]
        event = {"ph": "X", "pid": 1, "tid": tracks[node.device]}
        yield event | {
            "cat": "node",
            "name": node.label,
            "ts": clock,
            "dur": sum(lengths),
            "args": _args(node),
        }
        for launch, length in zip(node.launches, lengths, strict=True):
            yield event | {"cat": "launch", "name": launch.kernel, "ts": clock, "dur": length}
            clock += length


def _args(node: TimedNode) -> dict[str, Any]:
    figures = {"time_us": node.seconds * 1e6, "flops": node.work.flops, "bytes": node.work.nbytes}
    args = {"kernel": node.kernels, "inputs": ", ".join(node.inputs), "result": node.result}
    everything = args | figures | Rates.of(node)._asdict() | {"fallback": node.fallback or None}
    return {name: value for name, value in everything.items() if value is not None}
