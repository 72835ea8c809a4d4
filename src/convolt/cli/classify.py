"""The command `convolt classify`, which prints the likeliest labels of photos."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.batch.task import FileJob, Result, Task
from convolt.cli.batches import photos_in, print_each
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    BatchOptions,
    ModelOption,
    PhotosArgument,
)
from convolt.models.model import Model, Progress

if TYPE_CHECKING:
    from convolt.media.picture import Picture
    from convolt.models.tasks.classifier import Classifier


@takes_option_groups
def classify(
    photos: PhotosArgument,
    source: ModelOption = "microsoft/resnet-50",
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="How many labels to print.")] = 5,
    *,
    options: BatchOptions,
) -> None:
    """Name what each photo shows."""
    print_each(Classify(top), photos_in(photos), source, options)


@dataclass
class Classify(Task):
    top: int

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.classifier import Classifier

        return None if isinstance(model, Classifier) else "is no classifier"

    def compute(self, model: Classifier, data: Picture, job: FileJob, progress: Progress) -> Result:
        return [f"{probability:8.1%}  {label}" for label, probability in model.classify(data, top=self.top)]
