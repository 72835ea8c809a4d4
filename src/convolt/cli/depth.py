"""`convolt depth`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.batch.targets import Naming
from convolt.batch.task import FileJob, ModelChoice, Result, Task
from convolt.cli.batches import Setup, photos_in, save_each
from convolt.cli.options import (
    CheckOption,
    DevicesOption,
    MaxMemoryOption,
    ModelOption,
    PhotosArgument,
    PrecisionOption,
    ProfileOption,
    RayOption,
    SkipExistingOption,
    TraceOption,
)
from convolt.cli.profiling import Profiling
from convolt.models.model import Model, Progress

if TYPE_CHECKING:
    from convolt.media.picture import Picture
    from convolt.models.tasks.depth_estimator import DepthEstimator

OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture, a .npy file or a folder. By default NAME-depth.png in this folder.",
    ),
]
FormatOption = Annotated[
    str | None,
    typer.Option("--format", metavar="png|jpg|webp|tif|npy", help="For results that -o does not name."),
]
GreyOption = Annotated[bool, typer.Option("--grey", help="Grey instead of colour: 16 bits in PNG and TIFF.")]


def depth(
    photos: PhotosArgument,
    source: ModelOption = "depth-anything/Depth-Anything-V2-Small-hf",
    output: OutputOption = None,
    file_format: FormatOption = None,
    grey: GreyOption = False,
    skip_existing: SkipExistingOption = False,
    device: DevicesOption = "auto",
    ray: RayOption = None,
    precision: PrecisionOption = None,
    max_memory: MaxMemoryOption = None,
    profile: ProfileOption = False,
    trace: TraceOption = None,
    check: CheckOption = False,
) -> None:
    """Estimate how near each pixel of a photo is."""
    setup = Setup(ModelChoice(source, device, precision, max_memory), ray, Profiling(profile, trace, check))
    naming = Naming(output, "-depth", file_format, default="png", arrays=True)
    save_each(Depth(grey), photos_in(photos), naming, skip_existing, setup)


@dataclass
class Depth(Task):
    grey: bool

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.depth_estimator import DepthEstimator

        return None if isinstance(model, DepthEstimator) else "does not estimate depth"

    def compute(self, model: DepthEstimator, data: Picture, job: FileJob, progress: Progress) -> Result:
        from convolt.media.depth_map import depth_picture

        values = model.depth(data)
        if job.target and job.target.suffix.lower() == ".npy":
            return values
        return depth_picture(-values if model.is_metric else values, self.grey)
