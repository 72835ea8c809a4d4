"""Prints a network's result, for people or as a JSON line."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping

import numpy as np

from convolt.cores import thread_count
from convolt.harness.networks.results import Counts, NetworkResult, PeerResult, Times
from convolt.harness.networks.trial import TrialPlan
from convolt.harness.reporting import JSON_FORMAT, one_line
from convolt.runtime.inspection.explanation import duration, size


class NetworkReport:
    def __init__(self, plan: TrialPlan, versions: Mapping[str, str]) -> None:
        self._plan = plan
        self._versions = {**versions, "numpy": np.__version__}

    def opening(self) -> None:
        pass

    def network(self, result: NetworkResult) -> None:
        raise NotImplementedError

    def profile(self, result: NetworkResult) -> None:
        print(f"\nProfile of {result.network}\n{result.profile}\n", file=sys.stderr, flush=True)


class NetworkConsoleReport(NetworkReport):
    def opening(self) -> None:
        device = self._plan.device
        threads = f", {thread_count()} threads" if device.kind == "cpu" else ""
        print(one_line(f"{device.name} ({device.description}{threads}), timed at {self._plan.timed}"))
        print(one_line(_listed(self._versions)), flush=True)

    def network(self, result: NetworkResult) -> None:
        name = ", ".join(filter(None, (result.network, result.size, "cut down" * self._plan.small)))
        print(f"\n{name}: {result.status}", *(f"  {line}" for line in _lines(result)), sep="\n", flush=True)


def _lines(result: NetworkResult) -> Iterator[str]:
    if result.reason:
        yield one_line(result.reason)
    if result.errors:
        errors = ", ".join(f"{error:.1e} at {precision}" for precision, error in result.errors.items())
        yield f"error {errors}, against {one_line(_listed(result.versions))}"
    if counts := result.counts:
        pipelines = "" if counts.pipelines is None else f"{counts.pipelines} pipelines, "
        yield (
            f"first result in {result.first_result_seconds:.2f} s, {pipelines}{counts.launches} launches, "
            f"{counts.flops / 1e9:.1f} GFLOP, peak memory {size(counts.peak_memory_bytes)}"
        )
    if ours := result.times:
        yield _row("", "resident", "NumPy to NumPy")
        yield _row("convolt", *(duration(each.microseconds / 1e6) for each in ours))
        for name, peer in result.peers.items():
            if peer.status != "ok" or peer.times is None:
                yield one_line(f"{name}: {peer.status}: {peer.reason}")
                continue
            cells = (
                f"{duration(theirs.microseconds / 1e6)} ({theirs.microseconds / own.microseconds:.2f}x)"
                for theirs, own in zip(peer.times, ours, strict=True)
            )
            yield _row(name, *cells, f"{peer.precision}, {peer.layout}")


def _row(*cells: str) -> str:
    return "".join(f"{cell:<20}  " for cell in cells).rstrip()


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


class NetworkJsonReport(NetworkReport):
    def network(self, result: NetworkResult) -> None:
        plan = self._plan
        record = {
            "format": JSON_FORMAT,
            "mode": "models",
            "device": plan.device.name,
            "network": result.network,
            "size": result.size,
            "small": plan.small,
            "status": result.status,
            "reason": result.reason,
            "precision": plan.timed,
            "errors": {precision: _finite(error) for precision, error in result.errors.items()},
            **_times(result.times),
            "first_result_s": result.first_result_seconds,
            **(result.counts._asdict() if result.counts else dict.fromkeys(Counts._fields)),
            "peers": {name: _peer(peer) for name, peer in result.peers.items()},
            "threads": thread_count(),
            "description": plan.device.description,
            "versions": self._versions | result.versions,
        }
        print(json.dumps(record, allow_nan=False), flush=True)


def _peer(peer: PeerResult) -> dict[str, object]:
    return {
        "status": peer.status,
        "reason": peer.reason,
        "precision": peer.precision,
        "layout": peer.layout,
        "error": _finite(peer.error),
        **_times(peer.times),
        "peak_memory_bytes": peer.peak_memory_bytes,
    }


def _times(times: Times | None) -> dict[str, object]:
    if times is None:
        return dict.fromkeys(Times._fields)
    names = ("time_us", "spread_us", "runs")
    return {boundary: dict(zip(names, timing, strict=True)) for boundary, timing in times._asdict().items()}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


REPORTS: dict[str, type[NetworkReport]] = {"console": NetworkConsoleReport, "json": NetworkJsonReport}
