"""The command `convolt convert`, which saves an upscaler as a file that needs nothing but convolt."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from convolt.batch.targets import prepare_target
from convolt.cli.terminal import notify, show
from convolt.errors import UsageError
from convolt.models.loading import load_model
from convolt.models.locating import locate

SourceArgument = Annotated[str, typer.Argument(metavar="MODEL", help="Whatever `upscale -m` takes.")]
OutputOption = Annotated[Path, typer.Option("-o", "--output", metavar="FILE.gguf", readable=False)]


def convert(source: SourceArgument, output: OutputOption) -> None:
    """Save an upscaler so that it runs without PyTorch, spandrel or onnx."""
    from convolt.models.tasks.upscaler import Upscaler

    if output.suffix.lower() != ".gguf":
        raise UsageError(f"the output is a .gguf file, not {output}")
    prepare_target(output, [locate(source)])
    model = load_model(source, "cpu", None)
    if not isinstance(model, Upscaler):
        raise UsageError(f"{source} holds {model.name}, which is no upscaler")
    notify(f"converting {model.name}")
    model.save(output)
    show(output)
