"""The command `convolt run`, which runs an ONNX file, a .pt2 file or a saved program on .npy files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from convolt.atomic import atomic_file
from convolt.batch.targets import prepare_target
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    DeviceOption,
    MaxMemoryOption,
)
from convolt.cli.profiling import Profiling
from convolt.cli.terminal import notify, show
from convolt.errors import FileError, UsageError
from convolt.formats.quantized import Quantized
from convolt.frontends.onnx import is_onnx_name, read_onnx
from convolt.graph.host_array import host_array
from convolt.graph.trace import TensorType
from convolt.models.loading import archive_program, onnx_program, target_of
from convolt.runtime.program import Program, saved_program
from convolt.runtime.program_file import SavedFunction, SavedGraph, describe, read_program

FileArgument = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="An ONNX or .pt2 file, or a program saved by Program.save.", readable=False
    ),
]
InputsArgument = Annotated[
    list[Path] | None,
    typer.Argument(metavar="INPUT.npy...", help="One for each array that it takes.", readable=False),
]
OutputsOption = Annotated[
    list[Path],
    typer.Option("-o", "--output", metavar="OUTPUT.npy", help="Once for each result.", readable=False),
]
SavedPrecisionOption = Annotated[
    str | None,
    typer.Option(
        "--precision", metavar="f16|f32", help="By default as it was saved; for the others, as for a model."
    ),
]


@takes_option_groups
def run(
    file: FileArgument,
    outputs: OutputsOption,
    inputs: InputsArgument = None,
    device: DeviceOption = "auto",
    precision: SavedPrecisionOption = None,
    max_memory: MaxMemoryOption = None,
    *,
    profiling: Profiling,
) -> None:
    """Run an ONNX file, a .pt2 file or a saved program on .npy files."""
    sources = inputs or []
    function = (
        None
        if file.suffix.lower() == ".pt2"
        else read_onnx(file)
        if is_onnx_name(file)
        else read_program(file)
    )
    arguments: list[Any] = [_read_array(path) for path in sources]
    if isinstance(function, SavedFunction):
        variant, remaining = _variant_for(function, arguments), iter(arguments)
        arguments = [next(remaining) if isinstance(item, TensorType) else item for item in variant.signature]
        count = len(variant.graph.outputs)
    else:  # a .pt2 file's results are counted once it has run
        count = len(function.result_types if function else outputs)
    _prepare_outputs(outputs, count, [file, *sources])
    profiling.prepare([file, *sources])

    def loaded(precision: str | None) -> Program:
        if isinstance(function, SavedFunction):
            return saved_program(function, device, precision, max_memory)
        target = target_of(device, precision, max_memory)
        return onnx_program(function, target) if function else archive_program(file, target)

    program = loaded(precision)
    notify(f"{file} on {program.device} at {program.precision}")
    with profiling.checking(program.device):
        results = _results(program, arguments)
        if program.precision == "f16" and not all(map(_is_finite, results)):
            notify("f16 gave NaN or infinity; running again at f32")
            program = loaded("f32")
            results = _results(program, arguments)

    _require_one_each(outputs, len(results))
    for target, result in zip(outputs, results, strict=True):
        with atomic_file(target) as stream:
            np.save(stream, result)
        if not _is_finite(result):  # which may be meant, as the logarithm of 0 is
            notify(f"{target} holds NaN or infinity, computed at f32")
        show(target)
    if profiling.is_wanted:
        profiling.add(program.profile(*arguments))
        profiling.save()


def _results(program: Program, arguments: Sequence[Any]) -> list[NDArray[Any]]:
    returned = program(*arguments)
    results = [returned] if isinstance(returned, Quantized) or not isinstance(returned, tuple) else returned
    return [result.dequantize() if isinstance(result, Quantized) else result for result in results]


def _is_finite(array: NDArray[Any]) -> bool:
    return bool(np.isfinite(array).all())


def _read_array(path: Path) -> NDArray[Any]:
    from convolt.media.arrays import read_array

    try:
        return host_array(read_array(path)).data
    except UsageError as error:
        raise FileError(f"cannot read {path}: {error}") from error


def _variant_for(function: SavedFunction, arrays: Sequence[NDArray[Any]]) -> SavedGraph:
    """Chooses the saved variant by the arrays alone. Its static arguments stay as they were saved."""
    given = [TensorType(*host_array(array)[1:]) for array in arrays]
    fitting = [
        variant
        for variant in function.variants
        if [item for item in variant.signature if isinstance(item, TensorType)] == given
    ]
    if not fitting:
        raise function.not_saved_for(given)
    if len(fitting) > 1:
        listed = " and ".join(describe(variant.signature) for variant in fitting)
        raise UsageError(f"these inputs fit {listed}; choose between them from Python")
    return fitting[0]


def _require_one_each(outputs: Sequence[Path], results: int) -> None:
    if len(outputs) != results:
        raise UsageError(f"give -o once for each of the program's results: {results}, not {len(outputs)}")


def _prepare_outputs(outputs: Sequence[Path], results: int, sources: Sequence[Path]) -> None:
    _require_one_each(outputs, results)
    for target in outputs:
        if target.suffix.lower() != ".npy":
            raise UsageError(f"an output is a .npy file, not {target}")
        prepare_target(target, sources)
    if len({target.parent.resolve() / target.name for target in outputs}) < results:
        raise UsageError("two results would be saved under one name")
