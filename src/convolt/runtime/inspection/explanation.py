"""Makes the table behind `explain`, and the pieces that a profile's tables share with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from convolt.backends.base import RegisterUse
from convolt.runtime.placement import Placement
from convolt.runtime.schedule import Schedule


def report(placement: Placement, schedule: Schedule) -> str:
    """Returns the table of `explain`: a line for each node, and then the totals."""
    rows = []
    for placed in placement.steps:
        kernels = with_reason(", ".join(placed.kernels), placed.reason)
        rows.append([placed.step.label, repr(placed.step.output), placed.device.info.name, kernels])
    return "\n".join([*table(["node", "result", "device", "kernel"], rows), *totals(placement, schedule)])


def with_reason(kernels: str, fallback: str) -> str:
    return f"{kernels}  (fallback: {fallback})" if fallback else kernels


def totals(placement: Placement, schedule: Schedule, seconds: float | None = None) -> list[str]:
    launches = sum(len(segment.launches) for segment in schedule.segments)
    fallbacks = sum(bool(placed.reason) for placed in placement.steps)
    lines = [
        f"{len(placement.steps)} nodes, {launches} launches, {fallbacks} fallbacks, "
        f"precision {placement.precision}{'' if seconds is None else f', {duration(seconds)}'}"
    ]
    for device, plan in schedule.memory.items():
        constants = schedule.constant_bytes[device]
        lines.append(
            f"peak memory on {device.info.name}: {size(plan.nbytes + constants)} "
            f"({size(plan.nbytes)} working, {size(constants)} constants)"
        )
    return lines


def table(header: Sequence[str], rows: Sequence[Sequence[str]], figures: Container[str] = ()) -> list[str]:
    """Lays out rows as lines of aligned columns. Those named in `figures` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligners = [str.rjust if name in figures else str.ljust for name in header]
    return [
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)
        ).rstrip()
        for row in (header, *rows)
    ]


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(nbytes: int) -> str:
    return f"{nbytes / 2**10:.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:.1f} MiB"


def register_table(uses: Iterable[tuple[str, RegisterUse | None]]) -> Iterator[str]:
    """Gives each kernel's worst figures among its launches, or nothing if the driver tells none."""
    by_kernel = defaultdict(list)
    for kernel, use in uses:
        if use:
            by_kernel[kernel].append(use)
    if by_kernel:
        rows = [[kernel, *RegisterUse.worst(each).texts()] for kernel, each in by_kernel.items()]
        yield from table(["kernel", *RegisterUse._fields], rows, RegisterUse._fields)
