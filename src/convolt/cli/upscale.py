"""The command `convolt upscale`, which enlarges photos."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.batch.targets import Naming
from convolt.batch.task import FileJob, Result, Task
from convolt.cli.batches import photos_in, save_each
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    BatchOptions,
    FormatOption,
    ModelOption,
    PhotosArgument,
    QualityOption,
    SkipExistingOption,
)
from convolt.errors import UsageError
from convolt.models.model import Model, Progress
from convolt.runtime.inspection.profile import Profile

if TYPE_CHECKING:
    from convolt.media.picture import Picture
    from convolt.models.tasks.upscaler import Upscaler

OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A .png, .jpg, .webp or .tif file, or a folder. By default NAME-upscaled in this folder.",
    ),
]
ScaleOption = Annotated[
    float | None, typer.Option("--scale", metavar="FACTOR", help="By default the network's own.")
]
TileOption = Annotated[
    int | None,
    typer.Option("--tile", min=1, metavar="N", help="Pixels on a tile's side; smaller needs less memory."),
]


@takes_option_groups
def upscale(
    photos: PhotosArgument,
    source: ModelOption,
    output: OutputOption = None,
    scale: ScaleOption = None,
    tile: TileOption = None,
    file_format: FormatOption = None,
    quality: QualityOption = None,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Enlarge photos with an ESRGAN network."""
    if scale is not None and not 0 < scale < math.inf:
        raise UsageError(f"--scale is a number above 0, not {scale:g}")
    naming = Naming(output, "-upscaled", file_format)
    save_each(Upscale(scale, tile, quality), photos_in(photos), naming, skip_existing, source, options)


@dataclass
class Upscale(Task):
    scale: float | None
    tile: int | None
    quality: int | None
    step_name = "tiles"

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.upscaler import Upscaler

        return None if isinstance(model, Upscaler) else "is no upscaler"

    def compute(self, model: Upscaler, data: Picture, job: FileJob, progress: Progress) -> Result:
        job.check_fits(*model.output_size(data, self.scale))
        return model.upscale_picture(data, self.scale, self.tile, progress)

    def profile(self, model: Upscaler, data: Picture, job: FileJob) -> Profile:
        return model.profile_tile(data, self.tile)
