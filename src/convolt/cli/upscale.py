"""The command `convolt upscale`, which enlarges photos and videos."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.batch.clip_task import FrameTask
from convolt.batch.targets import Naming
from convolt.batch.task import FileJob, Result
from convolt.cli.clips import CodecOption, MediaArgument, save_each_with_clips
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    BatchOptions,
    FormatOption,
    ModelOption,
    QualityOption,
    SkipExistingOption,
)
from convolt.errors import UsageError
from convolt.models import defaults
from convolt.models.model import Model, Progress
from convolt.runtime.inspection.profile import Profile

if TYPE_CHECKING:
    from convolt.media.clip import Clip
    from convolt.media.picture import Picture
    from convolt.models.tasks.upscaler import Upscaler

OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture, an animation, a video or a folder. By default NAME-upscaled in this folder.",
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
    inputs: MediaArgument,
    source: ModelOption = defaults.UPSCALE.source,
    output: OutputOption = None,
    scale: ScaleOption = None,
    tile: TileOption = None,
    file_format: FormatOption = None,
    quality: QualityOption = None,
    codec: CodecOption = None,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Enlarge photos and videos."""
    if scale is not None and not 0 < scale < math.inf:
        raise UsageError(f"--scale is a number above 0, not {scale:g}")
    naming = Naming(output, "-upscaled", file_format)
    save_each_with_clips(
        UpscaleTask(scale, tile, quality), inputs, naming, codec, skip_existing, source, options
    )


@dataclass
class UpscaleTask(FrameTask):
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

    def over_frames(self, model: Upscaler, clip: Clip) -> Clip:
        from convolt.models.streaming import enlarged

        return enlarged(clip, model, self.scale, self.tile)
