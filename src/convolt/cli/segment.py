"""The command `convolt segment`, which saves a mask of the object at some points or in a box."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from convolt.batch.targets import Naming
from convolt.batch.task import FileJob, Result, Task
from convolt.cli.batches import photos_in, save_each
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    BatchOptions,
    ModelOption,
    PhotosArgument,
    SkipExistingOption,
)
from convolt.errors import UsageError
from convolt.models import defaults
from convolt.models.model import Model, Progress

if TYPE_CHECKING:
    from convolt.media.picture import Picture
    from convolt.models.tasks.segmenter import Segmenter

PointOption = Annotated[
    list[str] | None,
    typer.Option("--point", metavar="X,Y", help="A pixel of the object, from the top left. May be repeated."),
]
ExcludeOption = Annotated[
    list[str] | None,
    typer.Option("--exclude", metavar="X,Y", help="A pixel that is not of the object. May be repeated."),
]
BoxOption = Annotated[
    list[str] | None, typer.Option("--box", metavar="LEFT,TOP,RIGHT,BOTTOM", help="A box around the object.")
]
OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture or a folder. By default NAME-mask.png in this folder.",
    ),
]


@takes_option_groups
def segment(
    photos: PhotosArgument,
    source: ModelOption = defaults.SEGMENT.source,
    point: PointOption = None,
    exclude: ExcludeOption = None,
    box: BoxOption = None,
    output: OutputOption = None,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Make a mask of the object at some points or in a box."""
    inside, outside = _numbers("--point", "X,Y", point), _numbers("--exclude", "X,Y", exclude)
    boxes = _numbers("--box", "LEFT,TOP,RIGHT,BOTTOM", box)
    if not inside and not boxes:
        raise UsageError("say which object to mask, with --point X,Y or --box LEFT,TOP,RIGHT,BOTTOM")
    if len(boxes) > 1:
        raise UsageError("a mask is of one object, so give one --box")
    if any(left >= right or top >= bottom for left, top, right, bottom in boxes):
        raise UsageError("--box is LEFT,TOP,RIGHT,BOTTOM, in that order")
    if any(min(position) < 0 for position in inside + outside):
        raise UsageError("a point is counted from the top left, so X and Y are not below 0")

    task = SegmentTask(inside, outside, boxes[0] if boxes else None)
    save_each(task, photos_in(photos), Naming(output, "-mask", default="png"), skip_existing, source, options)


@dataclass
class SegmentTask(Task):
    points: list[list[float]]
    exclude: list[list[float]]
    box: list[float] | None

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.segmenter import Segmenter

        return None if isinstance(model, Segmenter) else "does not segment"

    def compute(self, model: Segmenter, data: Picture, job: FileJob, progress: Progress) -> Result:
        from convolt.media.picture import Picture

        mask = model.segment(data, points=self.points, exclude=self.exclude, box=self.box)
        return Picture(mask[..., None] * np.uint8(255))


def _numbers(option: str, form: str, texts: list[str] | None) -> list[list[float]]:
    def parsed(text: str) -> list[float]:
        with suppress(ValueError):
            numbers = [float(part) for part, _ in zip(text.split(","), form.split(","), strict=True)]
            if np.isfinite(numbers).all():
                return numbers
        raise UsageError(f"{option} is {form} in pixels, not {text!r}")

    return [parsed(text) for text in texts or []]
