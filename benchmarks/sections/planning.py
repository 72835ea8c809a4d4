"""Times the host's work for a new input shape: against the released convolt, and as a network gets deeper."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from stored import Row, Stored

from sections.released import RELEASE, compared, records
from sections.run import Run

PROBE = Path(__file__).parents[1] / "planning_probe.py"
_LAYERS_FOR_2000_STEPS = {"convolutions": 2000, "transformer": 286}
_SHAPES, _ROUNDS = 3, 3
_DIRECT_ROUNDS = 9  # its bar is narrow, and a shared host's speed changes by half within seconds
_LIMIT = 1e-3  # of the NMSE between the two versions' results, which round differently at f16


def new_shape(run: Run, result: Stored) -> Iterator[Row]:
    result["versions"]["released convolt"] = RELEASE
    for network, layers in _LAYERS_FOR_2000_STEPS.items():
        depth = 5 if run.small else layers
        new, old = _in_turns(run, network, (depth, False), (depth, True))
        row = compared(f"{network}, {new['steps']} steps", 1e6 * new["seconds"], 1e6 * old["seconds"])
        ours, theirs = np.array(new["result"]), np.array(old["result"])
        error = np.square(ours - theirs).sum() / np.square(theirs).sum()
        yield row if error <= _LIMIT else row | {"status": "fail", "reason": f"NMSE {error:.1e}"}


def depth(run: Run, result: Stored) -> Iterator[Row]:
    few = 2 if run.small else 500
    shallow, deep = _in_turns(run, "convolutions", (few, False), (10 * few, False), is_direct=True)
    for each in shallow, deep:
        figures = {"time_us": 1e6 * each["seconds"], "growth": each["seconds"] / shallow["seconds"]}
        yield {"case": f"{each['steps']} layers", "status": "ok", **figures}


def _in_turns(
    run: Run, network: str, *sides: tuple[int, bool], is_direct: bool = False
) -> list[dict[str, Any]]:
    """Each side is a depth, and whether the release runs it. They alternate, as a host's speed drifts."""

    def probe(layers: int, released: bool) -> dict[str, Any]:
        arguments = [str(PROBE), run.device.name, network, str(layers), str(1 if run.small else _SHAPES)]
        return records(run, arguments + ["direct"] * is_direct, released=released)[0]

    count = 1 if run.small else _DIRECT_ROUNDS if is_direct else _ROUNDS
    rounds = [[probe(*side) for side in sides] for _ in range(count)]
    return [
        own[0] | {"seconds": statistics.median(each["seconds"] for each in own)}
        for own in zip(*rounds, strict=True)
    ]
