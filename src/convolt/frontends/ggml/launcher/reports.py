"""Gathers one report from what a program's processes left in a folder.

Each process that loaded the plugin leaves `PID.plugin`, with a line for each failure. Each worker that was
asked for something leaves a `.json` file, which is empty until the worker ends.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

REPORT_FORMAT = 1

_PATIENCE_SECONDS = 2.0  # for workers to notice that their programs have ended
_NOT_LOADED = (
    "the program never loaded the plugin, so nothing ran on convolt. A static build cannot load it: "
    "use a release that has ggml as shared libraries, or build with -DBUILD_SHARED_LIBS=ON "
    "(stable-diffusion.cpp: -DSD_BUILD_SHARED_LIBS=ON -DSD_BUILD_SHARED_GGML_LIB=ON)"
)


def gather_report(folder: Path) -> dict[str, Any]:
    notes = [path.read_text("utf-8", "replace") for path in sorted(folder.glob("*.plugin"))]
    report: dict[str, Any] = {
        "format": REPORT_FORMAT,
        "plugin_loaded": bool(notes),
        "is_complete": True,
        "failures": list(dict.fromkeys(line for text in notes for line in text.splitlines())),
        "graphs": 0,
        "nodes_on_device": 0,
        "nodes_on_host": 0,
        "declines": {},
        "planning_seconds": 0.0,
        "device_seconds": 0.0,
        "host_seconds": 0.0,
    }
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for path in sorted(folder.glob("*.json")):
        while not (content := path.read_bytes()) and time.monotonic() < deadline:
            time.sleep(0.002)
        if content:
            _add(report, json.loads(content))
        else:
            report["is_complete"] = False
    return report


def closing_line(report: dict[str, Any]) -> str:
    if not report["plugin_loaded"]:
        return _NOT_LOADED
    if not report["graphs"]:
        if not report["is_complete"]:
            return "the worker left no report, so what ran where is not known"
        return "no graph ran on convolt" if report["failures"] else "the program gave convolt no graph to run"
    line = (
        f"{_counted(report['graphs'], 'graph')}: {_counted(report['nodes_on_device'], 'node')} on "
        f"{report['device']}, {report['nodes_on_host']:,} on the program's own CPU backend"
    )
    if declines := report["declines"]:
        line += f" ({'mostly ' if len(declines) > 1 else ''}{max(declines, key=declines.get)})"
    return line if report["is_complete"] else f"{line}; a worker left no report"


def _add(total: dict[str, Any], part: dict[str, Any]) -> None:
    """Numbers are summed, at any depth. Of other values, the last stays."""
    for name, value in part.items():
        if isinstance(value, dict):
            _add(total.setdefault(name, {}), value)
        else:
            total[name] = total.get(name, 0) + value if isinstance(value, int | float) else value


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
