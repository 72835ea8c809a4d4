"""Compiles the benchmark cases and the networks for GPUs that are not here, and tabulates their registers.

It needs a launcher of pretend GPUs, such as Mesa's drivers on its `drm-shim`. `LAUNCHER list` prints a name
and a description on each line, and `LAUNCHER run NAME COMMAND...` runs a command with that GPU as `vulkan:0`.
Nothing is executed on them. It exits with 1 if a chosen kernel spills.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from sections.pipelines import graph_of, launches_of

from convolt.backends.base import Launch, Precision, RegisterUse
from convolt.backends.gpu.device import GpuDevice
from convolt.errors import UnsupportedError
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType
from convolt.harness.ggml_cases.kinds import KINDS
from convolt.harness.networks.catalogue import Network, select_networks
from convolt.runtime.compiled_function import CompiledFunction
from convolt.runtime.devices import open_device

PAGE = Path(__file__).parents[1] / "docs" / "other-gpus-tables.md"
PRECISIONS: tuple[Precision, ...] = ("f32", "f16")
TIMED_NETWORK = "real-esrgan-x4plus"

Seeded = tuple[Network, Path, Any]  # a network, its weights and its input

_FIRST_CALL = (
    "import sys, numpy, convolt; "
    "convolt.load(sys.argv[1], 'vulkan:0', 'f16').upscale(numpy.zeros((256, 256, 3), numpy.uint8))"
)
_INTRODUCTION = """# Kernels on other GPUs

`benchmarks/other_gpus.py` writes this page. [Other GPUs](other-gpus.md) has the method and the units.
The kernels are those chosen for every op's benchmark cases and for {networks} networks. A row has the worst
figures among its pipelines.
"""


def seeded(network: Network, folder: Path) -> Seeded:
    module, function = network.reference.split(".")
    (folder := folder / network.name).mkdir()
    reference = getattr(import_module(f"convolt.harness.networks.references.{module}"), function)(
        folder, False
    )
    return network, reference.weights, reference.input


def network_launches(network: Seeded, precision: Precision) -> list[Launch]:
    """Plans every program of a network, and allocates nothing."""
    runner, launches = network[0].runner(network[1], "vulkan:0", precision, network[2]), []
    results: dict[object, list[TensorType]] = {}

    def plan(program: CompiledFunction, *signature: object) -> object:
        if (key := (program, *signature)) not in results:
            placement = program.plan(signature).placement
            launches.extend(launch for placed in placement.steps for launch in placed.launches)
            results[key] = [TensorType(view.shape, view.dtype) for view in placement.outputs]
        return results[key] if len(results[key]) > 1 or len(signature) > 1 else results[key][0]

    types: Any = [TensorType(np.shape(array), F32) for array in runner.arrays()]
    runner.on_device(plan, types)
    return launches


def all_launches(device: GpuDevice, networks: Sequence[Seeded], precision: Precision) -> Iterator[Launch]:
    for case in (case for kind in KINDS for case in kind.benchmarks()):
        try:
            yield from launches_of(graph_of(case), device, precision)
        except UnsupportedError as error:  # as a tensor may be too large for the device
            print(f"{case}: {error}", file=sys.stderr)
    for network in networks:
        yield from network_launches(network, precision)


def survey(networks: Sequence[Seeded]) -> dict[str, Any]:
    """Runs under the launcher, and gives each chosen kernel's pipelines and figures."""
    device = open_device("vulkan:0")
    assert isinstance(device, GpuDevice)
    kernels: dict[str, dict[Any, RegisterUse]] = defaultdict(dict)
    used_at = defaultdict(set)
    for precision in PRECISIONS:
        launch: Any
        for launch in all_launches(device, networks, precision):
            if (key := device.pipeline_key(launch)) not in kernels[launch.kernel]:
                use = device.register_use(launch)
                assert use and use.spills is not None, "this driver reports no spills"
                kernels[launch.kernel][key] = use
            used_at[launch.kernel].add(precision)
    rows = [
        [name, ", ".join(sorted(used_at[name])), len(uses), *RegisterUse.worst(list(uses.values()))]
        for name, uses in sorted(kernels.items())
    ]
    matrices = sorted({kernel.name for uses in kernels.values() for kernel, _ in uses if kernel.matrix_size})
    return {"driver": device.info.driver, "rows": rows, "matrix_kernels": len(matrices)}


def cold_seconds(launch: Sequence[str], weights: Path, source: Path | None) -> float:
    """Gives the CPU time that a first call takes with empty caches, less that of the same call again."""
    with tempfile.TemporaryDirectory() as cache:
        environment = (
            os.environ | {"CONVOLT_CACHE_DIR": cache} | ({"PYTHONPATH": str(source)} if source else {})
        )
        spent = [_children_seconds()]
        for _ in range(2):
            subprocess.run([*launch, sys.executable, "-c", _FIRST_CALL, weights], env=environment, check=True)
            spent.append(_children_seconds())
    return (spent[1] - spent[0]) - (spent[2] - spent[1])


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], texts: int) -> str:
    """The first `texts` columns hold words, and the others numbers."""
    rules = ["---"] * texts + ["--:"] * (len(titles) - texts)
    lines = [titles, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, f"|{'|'.join(rules)}|", *body]) + "\n"


def page(surveys: dict[str, Any], networks: int, compiling: Sequence[Sequence[object]]) -> str:
    summary = [
        [
            gpu,
            each["matrix_kernels"],
            sum(row[2] for row in each["rows"]),
            sum(bool(row[4]) for row in each["rows"]),
        ]
        for gpu, each in surveys.items()
    ]
    parts = [
        _INTRODUCTION.format(networks=networks),
        table(["GPU", "Kernels on matrix units", "Pipelines", "Kernels that spill"], summary, 1),
    ]
    if compiling:
        parts += [
            "## Compile time\n",
            "CPU seconds that empty caches add to Real-ESRGAN x4plus on a picture of 256×256, at f16.\n",
            table(["GPU", "convolt", "The release", "Share"], compiling, 1),
        ]
    titles = ["Kernel", "Precision", "Pipelines", "Registers", "Spills", "Occupancy"]
    for gpu, each in surveys.items():
        parts += [f"## {gpu}\n", f"{each['driver']}.\n", table(titles, each["rows"], 2)]
    return "\n".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher")
    parser.add_argument("--gpus", nargs="+", help="only these")
    parser.add_argument("--networks", metavar="PATTERN", help="only those that match")
    parser.add_argument("--released", type=Path, metavar="SRC", help="compare compile times with this source")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="GPUs at a time")
    parser.add_argument("-o", "--output", type=Path, default=PAGE)
    parser.add_argument("--survey", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.survey:
        print(json.dumps(survey(pickle.loads(options.survey.read_bytes()))))
        return 0

    listed = subprocess.check_output([options.launcher, "list"], text=True).splitlines()
    gpus = {
        name: text
        for name, text in (line.split(None, 1) for line in listed)
        if name in (options.gpus or [name])
    }
    with tempfile.TemporaryDirectory() as folder:
        networks = [seeded(network, Path(folder)) for network in select_networks(options.networks)]
        (listing := Path(folder, "networks")).write_bytes(pickle.dumps(networks))

        def surveyed(name: str) -> Any:
            command = [options.launcher, "run", name, sys.executable, __file__, "-", "--survey", listing]
            found = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(name, "spills in:", [row[0] for row in found["rows"] if row[4]] or "nothing", flush=True)
            return found

        with ThreadPoolExecutor(options.jobs) as pool:
            surveys = dict(zip(gpus.values(), pool.map(surveyed, gpus), strict=True))
        compiling = []
        timed = [weights for network, weights, _ in networks if network.name == TIMED_NETWORK]
        for name in gpus if options.released and timed else ():
            launch = [options.launcher, "run", name]
            ours, theirs = (cold_seconds(launch, timed[0], source) for source in (None, options.released))
            compiling.append([gpus[name], f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    options.output.write_text(page(surveys, len(networks), compiling), "utf-8")
    return int(any(row[4] for each in surveys.values() for row in each["rows"]))


if __name__ == "__main__":
    sys.exit(main())
