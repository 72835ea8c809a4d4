"""Times whole networks against PyTorch, through `convolt perf --models`."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from stored import Row, Stored

from convolt.errors import Error
from sections.run import Run

_ON_THE_CPU = "real-esrgan-x4plus|resnet-50"
_WITH_TARGETS = f"{_ON_THE_CPU}|depth-anything-small|mobile-sam|gemma-3-vision|wan-2.1-decode|birefnet"
_STORED_ONCE = ("format", "mode", "device", "description", "precision", "small", "threads", "versions")


def with_targets(run: Run, result: Stored) -> Iterator[Row]:
    return _timed(run, result, f"^({_ON_THE_CPU if run.device.kind == 'cpu' else _WITH_TARGETS})$")


def others(run: Run, result: Stored) -> Iterator[Row]:
    return _timed(run, result, f"^(?!({_WITH_TARGETS})$)")


def _timed(run: Run, result: Stored, pattern: str) -> Iterator[Row]:
    command = [sys.executable, "-m", "convolt", "perf", "--models", "--vs", "torch", "--output", "json"]
    command += ["-b", run.device.name, "-p", pattern, *(["--small"] if run.small else [])]
    command += ["--timeout", str(run.timeout), *(["--jobs", str(run.jobs)] if run.jobs else [])]
    has_failure = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for record in map(json.loads, process.stdout):
            result["precision"] = record["precision"]
            result["versions"] |= {
                name: each for name, each in record["versions"].items() if name != "driver"
            }
            has_failure |= record["status"] in ("fail", "crashed")
            yield as_row(record)
    if process.returncode != int(has_failure):
        raise Error(f"perf --models ended with status {process.returncode}")


def as_row(record: dict[str, Any]) -> Row:
    """Turns a network's record into a stored row, which keeps the record too.

    Its figures are from an input on the device to a result there, unless their names say otherwise.
    """
    row: Row = {"case": record["network"], "status": record["status"], "reason": record["reason"]}
    if record["status"] == "ok":
        timed = {name: peer for name, peer in record["peers"].items() if peer["status"] == "ok"}
        row["time_us"] = record["resident"]["time_us"]
        row["peers"] = {name: peer["resident"]["time_us"] for name, peer in timed.items()}
        row["ratios"] = {
            name + suffix: peer[boundary]["time_us"] / record[boundary]["time_us"]
            for boundary, suffix in (("resident", ""), ("numpy", "_numpy"))
            for name, peer in timed.items()
        }
        row["peer_problems"] = {
            name: f"{peer['status']}: {peer['reason']}"
            for name, peer in record["peers"].items()
            if name not in timed
        }
    return row | {"record": {key: value for key, value in record.items() if key not in _STORED_ONCE}}
