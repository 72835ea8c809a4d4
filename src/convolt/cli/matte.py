"""The command `convolt matte`, which cuts the subjects of photos out of their backgrounds."""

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
    from convolt.models.tasks.matting import Matting

_SIZE_STEP = 32

OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture, a video or a folder. By default NAME-cutout.png, or .mov, in this folder.",
    ),
]
SizeOption = Annotated[
    int | None,
    typer.Option("--size", metavar="N", help="Pixels a side that the network sees; usually 1024."),
]
MaskOption = Annotated[bool, typer.Option("--mask", help="Save only the alpha, as a grey picture.")]


@takes_option_groups
def matte(
    inputs: MediaArgument,
    source: ModelOption = defaults.MATTE.source,
    output: OutputOption = None,
    mask: MaskOption = False,
    size: SizeOption = None,
    file_format: FormatOption = None,
    quality: QualityOption = None,
    codec: CodecOption = None,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Cut the subject of each photo or video out of its background, with BiRefNet."""
    from convolt.models.preprocessing import MAX_SIZE

    if size is not None and size not in range(_SIZE_STEP, MAX_SIZE + 1, _SIZE_STEP):
        raise UsageError(f"--size is a multiple of {_SIZE_STEP} up to {MAX_SIZE}, not {size}")
    naming = Naming(output, "-mask" if mask else "-cutout", file_format, default="png")
    task = MatteTask(mask, size, quality)
    save_each_with_clips(task, inputs, naming, codec, skip_existing, source, options, makes_alpha=not mask)


@dataclass
class MatteTask(FrameTask):
    mask: bool
    size: int | None
    quality: int | None

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.matting import Matting

        return None if isinstance(model, Matting) else "cannot matte"

    def compute(self, model: Matting, data: Picture, job: FileJob, progress: Progress) -> Result:
        from convolt.media.picture import Picture

        job.check_fits(data.height, data.width)
        cutout = model.cut_out(data, self.size)
        assert cutout.alpha is not None
        return Picture(cutout.alpha) if self.mask else cutout

    def profile(self, model: Matting, data: Picture, job: FileJob) -> Profile:
        return model.profile_at(data, self.size)

    def over_frames(self, model: Matting, clip: Clip) -> Clip:
        from convolt.models.streaming import cutouts

        return cutouts(clip, model, self.size, self.mask)
