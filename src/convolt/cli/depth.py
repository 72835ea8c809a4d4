"""The command `convolt depth`, which saves a depth map of each photo or frame."""

from __future__ import annotations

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
    ModelOption,
    QualityOption,
    SkipExistingOption,
)
from convolt.models import defaults
from convolt.models.model import Model, Progress

if TYPE_CHECKING:
    from convolt.media.clip import Clip
    from convolt.media.picture import Picture
    from convolt.models.tasks.depth_estimator import DepthEstimator

OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture, a video, a .npy file or a folder. By default NAME-depth.png in this folder.",
    ),
]
FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="png|jpg|webp|tif|npy|mp4|...", help="For results that -o does not name."
    ),
]
GreyOption = Annotated[bool, typer.Option("--grey", help="Grey instead of colour: 16 bits in PNG and TIFF.")]


@takes_option_groups
def depth(
    inputs: MediaArgument,
    source: ModelOption = defaults.DEPTH.source,
    output: OutputOption = None,
    file_format: FormatOption = None,
    grey: GreyOption = False,
    quality: QualityOption = None,
    codec: CodecOption = None,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Estimate how near each pixel of a photo or a video is."""
    naming = Naming(output, "-depth", file_format, default="png", arrays=True)
    save_each_with_clips(DepthTask(grey, quality), inputs, naming, codec, skip_existing, source, options)


@dataclass
class DepthTask(FrameTask):
    grey: bool
    quality: int | None = None

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.depth_estimator import DepthEstimator

        return None if isinstance(model, DepthEstimator) else "does not estimate depth"

    def compute(self, model: DepthEstimator, data: Picture, job: FileJob, progress: Progress) -> Result:
        from convolt.media.depth_map import depth_picture

        values = model.depth(data)
        if job.target and job.target.suffix.lower() == ".npy":
            return values
        return depth_picture(-values if model.is_metric else values, self.grey)

    def over_frames(self, model: DepthEstimator, clip: Clip) -> Clip:
        from convolt.models.streaming import depth_maps

        return depth_maps(clip, model, self.grey)
