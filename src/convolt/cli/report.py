"""The command `convolt report`, which prints what a bug report needs. It imports the harness late."""

from __future__ import annotations

import itertools
import math
import platform
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, cast

import typer

from convolt.cli.devices import devices as print_devices
from convolt.errors import Error
from convolt.runtime.devices import canonical_name, devices, open_device

if TYPE_CHECKING:
    from convolt.backends.base import Precision
    from convolt.harness.ggml_cases.case import Case
    from convolt.harness.ggml_cases.results import Mode

_PACKAGES = ("convolt", "numpy", "vulkan", "pyobjc-framework-Metal")
_CASES_PER_KIND = 3
_SMALL = 2**20  # bytes of operands and result
_TIMED_OPS = ("CONV_2D", "CONV_2D_DW", "IM2COL", "MUL_MAT")


def report(
    device: Annotated[
        str | None, typer.Option("-b", "--device", help="Only this device; by default every GPU, or the CPU.")
    ] = None,
) -> None:
    """Print the system, a short sweep and a few timings, to paste into a bug report."""
    gpus = [info.name for info in devices() if info.kind not in ("cpu", "software")]
    names = [canonical_name(device)] if device is not None else gpus or ["cpu"]
    print(f"{platform.platform()}, Python {platform.python_version()}")
    print(", ".join(filter(None, map(_version, _PACKAGES))), end="\n\n")
    print_devices()
    passed = [_report_on(name) for name in names]
    raise typer.Exit(0 if all(passed) else 1)


def _report_on(device: str) -> bool:
    if not (_sweep("test", device, _checked_cases()) and _sweep("perf", device, _timed_cases())):
        return False
    _print_registers(device)  # in this process, so only once workers have shown that the driver is sound
    return True


def _print_registers(name: str) -> None:
    """Prints what the driver tells of the kernels of the timed cases."""
    from convolt.harness.ggml_cases.graphs import case_graph
    from convolt.runtime.inspection.explanation import register_table
    from convolt.runtime.plan import plan_graph

    device, uses = open_device(name), []
    for case, precision in itertools.product(_timed_cases(), ("f32", "f16")):
        weights = {each.name: each.zeros() for each in case.allocations() if each.use == "weight"}
        with suppress(Error):  # the sweep has told of it
            for placed in plan_graph(
                case_graph(case, weights), device, cast("Precision", precision)
            ).placement.steps:
                uses += [(launch.kernel, device.register_use(launch)) for launch in placed.launches]
    if lines := list(register_table(uses)):
        print(f"\nregisters on {name}", *(f"  {line}" for line in lines), sep="\n")


def _version(package: str) -> str:
    from importlib import metadata  # slow to import, and only this command needs it

    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return ""


def _checked_cases() -> list[Case]:
    """Picks a few small cases of each kind, and the same ones in every report."""
    from convolt.harness.ggml_cases.kinds import KINDS

    pools = [[case for case in kind.sweep() if case.nbytes < _SMALL] for kind in KINDS]
    return [case for pool in pools for case in random.Random(0).sample(pool, min(len(pool), _CASES_PER_KIND))]


def _timed_cases() -> list[Case]:
    """Picks each op's benchmark nearest to 4 MiB: it outlasts a launch, and is still quick to check."""
    from convolt.harness.ggml_cases.kinds import KINDS

    pools = [kind.benchmarks() for kind in KINDS if kind.op in _TIMED_OPS]
    return [min(pool, key=lambda case: abs(math.log2(case.nbytes) - 22)) for pool in pools]


def _sweep(mode: Mode, device: str, cases: Sequence[Case]) -> bool:
    """Prints what failed and what was timed. A device that does not open is part of the report too."""
    from convolt.harness.ggml_cases.engines.base import EngineTarget
    from convolt.harness.ggml_cases.results import exit_status
    from convolt.harness.ggml_cases.sweep import CaseSweep, SweepSettings
    from convolt.harness.reporting import one_line

    print(f"\n{mode} on {device}", flush=True)
    results = []
    try:
        with CaseSweep(SweepSettings(mode, EngineTarget("convolt", device)), cases) as sweep:
            for case, result in sweep.results():
                results.append(result)
                if result.status in ("fail", "crashed"):
                    print(
                        f"  {case}\n    {result.status}: {one_line(result.reason)} {result.kernel}".rstrip()
                    )
                elif result.timing:
                    print(f"  {case}\n    {result.timing.microseconds:.1f} us, {result.kernel}")
    except Error as error:
        print(f"  {error}")
        return False
    counts = ", ".join(f"{n} {status}" for status, n in Counter(each.status for each in results).items())
    print(f"  {counts} at {' and '.join(map(str, sweep.precisions))}")
    return exit_status(mode, results) == 0
