"""The command `convolt tune`, which times a GPU's candidate kernels and stores the quickest."""

from __future__ import annotations

import json
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.atomic import atomic_file
from convolt.cli.harness import Listing, Ops, Pattern
from convolt.cli.options import DeviceOption, MaxMemoryOption, PrecisionOption
from convolt.cli.terminal import notify, show
from convolt.errors import FileError, OutOfMemoryError, UnsupportedError, UsageError
from convolt.models.loading import load
from convolt.runtime.devices import open_device
from convolt.runtime.program import Program, compiled_of, precision_named

if TYPE_CHECKING:
    from convolt.backends.base import DeviceInfo
    from convolt.harness.tuning.race import RaceResult


class Format(StrEnum):
    console = "console"
    json = "json"


InputsArgument = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[INPUT...]", help="Files of the sizes that the model will get.", readable=False),
]
ModelOption = Annotated[
    str | None, typer.Option("-m", "--model", metavar="MODEL", help="A model, or a saved program.")
]
OutputOption = Annotated[Format, typer.Option("--output", help="json gives every candidate's time.")]


def tune(
    inputs: InputsArgument = None,
    source: ModelOption = None,
    ops: Ops = None,
    pattern: Pattern = None,
    listing: Listing = None,
    output: OutputOption = Format.console,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
    max_memory: MaxMemoryOption = None,
) -> None:
    """Time the kernels that could run a model's layers, or some cases, and keep the quickest."""
    from convolt.backends.gpu.device import GpuDevice
    from convolt.backends.gpu.tuning_file import VARIABLE, read_tuning, tuning_path
    from convolt.harness.tuning import race

    if bool(source) == bool(ops or pattern or listing) or (inputs and not source):
        raise UsageError("tune takes a model, as in -m MODEL PHOTO, or cases, as in -o CONV_2D")
    if (path := tuning_path()) is None:
        raise UsageError(f"{VARIABLE} is off, so there is nowhere to keep the results")
    read_tuning(path)  # before the work, as a file that cannot be read is not written over
    gpu = open_device(device)
    if not isinstance(gpu, GpuDevice):
        raise UsageError("only a GPU has kernels to choose from; `convolt devices` lists them")

    with race.choices_made(gpu) as choices:
        if source:
            _plan_model(source, inputs or [], gpu.info.name, precision, max_memory)
        else:
            _plan_cases(ops, pattern, listing, gpu.info, precision)
    contested = [choice for choice in choices.values() if len(choice.candidates) > 1]
    if not contested:
        raise UsageError("nothing here has a choice of kernels, so nothing was tuned")
    notify(f"tuning {len(contested)} layers on {gpu.info.name} ({gpu.info.description})")

    tuned, improved, wrong = 0, 0, []
    for choice in contested:
        try:
            outcome = race.tune(gpu, choice)
        except OutOfMemoryError as error:  # such as a layer of a tile size that was tried and found too large
            notify(f"passed over {choice.key}: {error}")
            continue
        tuned += 1
        _store(path, gpu.info, outcome)  # at once, so that Ctrl-C loses nothing
        gpu.winners[outcome.key] = outcome.winner.kernel
        improved += outcome.winner is not outcome.untuned
        wrong += [
            f"{trial.kernel} on {outcome.key}" for trial in outcome.trials if trial.microseconds is None
        ]
        show(_as_json(gpu.info, outcome) if output is Format.json else _as_line(outcome))
    if not tuned:
        raise OutOfMemoryError(f"no layer fits in the memory of {gpu.info.name}, so nothing was tuned")
    notify(f"{improved} of {tuned} layers have a quicker kernel; saved in {path}")
    for each in wrong:
        notify(f"passed over {each}, as its result differs; please report this")
    raise typer.Exit(1 if wrong else 0)


def _plan_model(
    source: str, inputs: list[Path], device: str, precision: str | None, max_memory: str | None
) -> None:
    from convolt.models.tasks.autoencoder import Autoencoder

    model = load(source, device, precision, max_memory)
    if isinstance(model, Program):
        if inputs:
            raise UsageError(f"{source} is a saved program, which knows its sizes and takes no input here")
        for signature in compiled_of(model).signatures():
            compiled_of(model).plan(signature)
    elif not inputs:
        raise UsageError(f"name a file of the size that {model.name} will get, as in -m MODEL PHOTO")
    elif isinstance(model, Autoencoder):
        for path in inputs:
            model.decode(model.encode(path))
    else:
        for path in inputs:
            model.explain(path)


def _plan_cases(
    ops: str | None, pattern: str | None, listing: Path | None, info: DeviceInfo, precision: str | None
) -> None:
    from convolt.harness.ggml_cases.engines.base import EngineTarget
    from convolt.harness.ggml_cases.engines.native import NativeEngine
    from convolt.harness.ggml_cases.selection import select_cases

    engine = NativeEngine(EngineTarget("convolt", info.name))
    chosen = precision_named(precision or ("f16" if info.matrix_size else "f32"))
    for case in select_cases(ops, pattern, listing, timed=True):
        with suppress(UnsupportedError):
            engine.select(case, chosen)


def _store(path: Path, info: DeviceInfo, outcome: RaceResult) -> None:
    from convolt.backends.gpu.tuning_file import with_entries

    entry = {
        "kernel": outcome.winner.kernel,
        "microseconds": outcome.winner.microseconds,
        "untuned_microseconds": outcome.untuned.microseconds,
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    content = with_entries(path, info, {outcome.key: entry})
    with atomic_file(path) as file:
        file.write(content)


def _as_line(outcome: RaceResult) -> str:
    before, after = outcome.untuned, outcome.winner
    change = "stays" if after is before else f"-> {after.kernel} {after.microseconds:.1f} us"
    return f"{outcome.key}: {before.kernel} {before.microseconds:.1f} us {change}"


def _as_json(info: DeviceInfo, outcome: RaceResult) -> str:
    trials = [trial._asdict() for trial in outcome.trials]
    record = {"format": 1, "device": info.description, "driver": info.driver, "layer": outcome.key}
    return json.dumps(record | {"winner": outcome.winner.kernel, "trials": trials})
