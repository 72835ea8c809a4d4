"""Arguments and options that several commands share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import typer

from convolt.batch.task import ModelChoice
from convolt.cli.option_groups import OptionGroup
from convolt.cli.profiling import Profiling

PhotosArgument = Annotated[
    list[str], typer.Argument(metavar="PHOTO...", help="Picture files, folders, or patterns like '**/*.jpg'.")
]
MODEL_HELP = "A weight file, a folder, or on the hub OWNER/NAME, OWNER/NAME/FILE or an address."
ModelOption = Annotated[str, typer.Option("-m", "--model", metavar="MODEL", help=MODEL_HELP)]
FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="png|jpg|webp|tif|gif|mp4|...", help="For results that -o does not name."
    ),
]
QualityOption = Annotated[
    int | None,
    typer.Option(
        "--quality", min=1, max=100, metavar="1..100", help="Of JPEG, WebP and videos; by default 95."
    ),
]
SkipExistingOption = Annotated[
    bool, typer.Option("--skip-existing", help="Pass over inputs whose results exist.")
]
DeviceOption = Annotated[
    str, typer.Option("-b", "--device", help="auto, cpu, vulkan[:N] or metal[:N]; ggml's names work too.")
]
DevicesOption = Annotated[
    str, typer.Option("-b", "--device", help="auto, cpu, vulkan[:N], metal[:N], or all for every GPU.")
]
RayOption = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Spread the files over this Ray cluster.")
]
PrecisionOption = Annotated[
    str | None,
    typer.Option("--precision", metavar="f16|f32", help="By default f16 on a device with matrix units."),
]
MaxMemoryOption = Annotated[
    str | None,
    typer.Option("--max-memory", metavar="SIZE", help="The most device memory to use, such as 512M."),
]


@dataclass(frozen=True)
class DeviceOptions(OptionGroup):
    """The options that say where and how a model runs."""

    device: DeviceOption = "auto"
    precision: PrecisionOption = None
    max_memory: MaxMemoryOption = None

    def model(self, source: str) -> ModelChoice:
        return ModelChoice(source, self.device, self.precision, self.max_memory)


@dataclass(frozen=True, kw_only=True)
class BatchOptions(OptionGroup):
    """The options of every command that runs a model over many files."""

    device: DevicesOption = "auto"
    ray: RayOption = None
    precision: PrecisionOption = None
    max_memory: MaxMemoryOption = None
    profiling: Profiling

    def model(self, source: str) -> ModelChoice:
        return ModelChoice(source, self.device, self.precision, self.max_memory)
