"""Fits the rates in `selectors/cost.py` to the times of rival kernels.

python benchmarks/fit_costs.py measure TIMES.json [-b DEVICE]    # on a GPU, in a minute or two
python benchmarks/fit_costs.py fit TIMES.json                    # anywhere; prints the rates

`fitted_times.json` has an H200's times. Take over new rates only if they make clearly better choices.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fitted_layers import Layer, layers
from sections.devices import Gpu

from convolt.backends.base import Launch, Refusal
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.host import Capabilities
from convolt.backends.gpu.launch import KernelTarget, selectors
from convolt.backends.gpu.library import library
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Choice
from convolt.harness.tuning.rivals import Bench

RATES = (
    *("STREAMED_PRODUCTS", "MATRIX_PRODUCTS", "SHARED_BYTES", "MEMORY_BYTES", "CONVERTED_BYTES"),
    *("GATHERED_ELEMENTS", "NARROWED_ELEMENTS", "SPILLED_REGISTERS", "FINISHED_SUMS", "STAGED_PRODUCTS"),
    *("FINISHING_LATENCY", "BARRIER_LATENCY", "WEIGHT_LATENCY", "COLUMN_LATENCY", "LONE_SLOWDOWN"),
    "MEMORY_LATENCY",
)
_CYCLES_A_MICROSECOND = 1755  # an H100's
_WORTH_TIMING, _MOST_RIVALS = 1.7, 10  # times the best estimate, and for one layer
_ROUNDS, _WARM_UP_SECONDS = 3, 4
_FACTORS = (1.6, 1.25, 1.1)
_CHOICE_WEIGHT = 6  # of the time that a wrong choice loses, beside the estimates' error

Times = dict[str, dict[str, float]]  # microseconds, by layer and candidate


def choice_for(layer: Layer, device: Capabilities) -> Choice:
    found: list[Choice] = []
    selectors.of(layer.step.op)(
        layer.step, KernelTarget(library(), device, layer.precision, observer=found.append)
    )
    return found[-1]


def _rivals(choice: Choice) -> Iterator[tuple[str, list[Launch]]]:
    ranked = sorted((each for each in choice.candidates if each.fits), key=lambda each: each.cycles)
    for candidate in ranked[:_MOST_RIVALS]:
        if candidate.cycles <= _WORTH_TIMING * ranked[0].cycles:
            with suppress(Refusal):
                yield candidate.name, list(candidate.launches())


def measure(device: GpuDevice) -> Times:
    choices = {layer.name: choice_for(layer, device.capabilities) for layer in layers()}
    races = {name: dict(_rivals(choice)) for name, choice in choices.items()}
    device.compile([launch for rivals in races.values() for each in rivals.values() for launch in each])
    times, warm = {}, time.perf_counter() + _WARM_UP_SECONDS
    for name, rivals in races.items():
        bench = Bench(device, choices[name].output, list(rivals.values()))
        batches = [bench.batch(launches) for launches in rivals.values()]
        while time.perf_counter() < warm:  # an idle GPU has slowed its clock
            bench.seconds(batches[0])
        rounds = [[bench.seconds(batch) for batch in batches] for _ in range(_ROUNDS)]
        medians = (round(1e6 * statistics.median(each), 2) for each in zip(*rounds, strict=True))
        times[name] = dict(zip(rivals, medians, strict=True))
    return times


def score(known: list[Layer], times: Times, device: Capabilities) -> tuple[float, float]:
    """Gives the mean error of an estimate and the mean loss of a choice against the best, as logarithms."""
    errors, losses = [], []
    for layer in known:
        timed = times[layer.name]
        cycles = {
            each.name: each.cycles for each in choice_for(layer, device).candidates if each.name in timed
        }
        errors.append(
            statistics.fmean(
                abs(math.log(n / _CYCLES_A_MICROSECOND / timed[name])) for name, n in cycles.items()
            )
        )
        losses.append(math.log(timed[min(cycles, key=cycles.__getitem__)] / min(timed.values())))
    return statistics.fmean(errors), statistics.fmean(losses)


def fit(times: Times, device: Capabilities) -> None:
    """Moves one rate at a time, in ever smaller steps, for as long as that helps."""
    known = [layer for layer in layers() if layer.name in times]

    def badness() -> float:
        error, loss = score(known, times, device)
        return error + _CHOICE_WEIGHT * loss

    def report(when: str) -> None:
        error, loss = map(math.expm1, score(known, times, device))
        print(
            f"{when}: an estimate is off by {error:.1%}, and a choice takes {loss:.1%} longer than the best"
        )

    print(f"{sum(map(len, times.values()))} times of {len(known)} layers")
    report("as they are")
    least = badness()
    for factor in _FACTORS:
        for name in RATES:
            for change in factor, 1 / factor:
                while True:
                    before = getattr(cost, name)
                    setattr(cost, name, before * change)
                    if (tried := badness()) >= least - 1e-4:
                        setattr(cost, name, before)
                        break
                    least = tried
    report("fitted")
    print(*(f"{name} = {float(f'{getattr(cost, name):.3g}'):g}" for name in RATES), sep="\n")


def read(path: Path) -> tuple[Times, Capabilities]:
    stored = json.loads(path.read_text("utf-8"))
    fields: dict[str, Any] = stored["capabilities"]
    sets = {name: frozenset(fields[name]) for name in ("features", "matrix_sizes")}
    return stored["times"], Capabilities(**fields | sets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("times", type=Path)
    parser.add_argument("-b", "--device", default="auto")
    options = parser.parse_args()
    if options.action == "measure":
        device = Gpu(options.device)()
        stored = {"card": device.info.description, "capabilities": dataclasses.asdict(device.capabilities)}
        options.times.write_text(json.dumps(stored | {"times": measure(device)}, default=sorted, indent=1))
    else:
        fit(*read(options.times))


if __name__ == "__main__":
    main()
