"""The command `convolt devices`, which lists the GPUs and the CPU."""

from __future__ import annotations

import sys

from convolt.runtime.devices import devices as list_devices
from convolt.runtime.devices import survey


def devices() -> None:
    """List the devices that convolt can run on."""
    for info in list_devices():
        facts = [info.kind, f"{info.memory / 2**30:.1f} GiB" if info.memory else "", info.driver]
        if info.matrix_size:
            facts.append(f"{info.matrix_size}x{info.matrix_size} matrix units")
        print(f"{info.name:<9} {info.description} ({', '.join(filter(None, facts))})")
        if info.note:
            print(f"{'':<9} {info.note}")
    for problem in survey().problems:
        print(f"convolt: {problem}", file=sys.stderr)
