"""The command `convolt classify`, which prints the likeliest labels of photos."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from convolt.batch.task import FileJob, ResizingTask, Result
from convolt.cli.batches import photos_in, print_each
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    BatchOptions,
    ModelOption,
    PhotosArgument,
)
from convolt.models import defaults
from convolt.models.model import Model, Prediction, Progress

if TYPE_CHECKING:
    from convolt.media.reading import ImageLike
    from convolt.models.tasks.classifier import Classifier
    from convolt.models.tasks.picture_model import Resized

_BATCH = 16  # one small picture leaves most of a GPU idle
_FEWEST_BATCHES = 2  # so that padding the last one wastes little


@takes_option_groups
def classify(
    photos: PhotosArgument,
    source: ModelOption = defaults.CLASSIFY.source,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="How many labels to print.")] = 5,
    *,
    options: BatchOptions,
) -> None:
    """Name what each photo shows."""
    print_each(ClassifyTask(top), photos_in(photos), source, options)


@dataclass
class ClassifyTask(ResizingTask):
    top: int

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.classifier import Classifier

        return None if isinstance(model, Classifier) else "is no classifier"

    def compute(
        self, model: Classifier, data: ImageLike | Resized, job: FileJob, progress: Progress
    ) -> Result:
        return _lines(model.classify(data, top=self.top))

    def batch_size(self, model: Classifier, files: int) -> int:
        return _BATCH if model.device != "cpu" and files >= _FEWEST_BATCHES * _BATCH else 1

    def compute_batch(self, model: Classifier, data: Sequence[Resized], size: int) -> Sequence[Result]:
        return [_lines(predictions) for predictions in model.classify_batch(data, size, self.top)]


def _lines(predictions: Sequence[Prediction]) -> list[str]:
    return [f"{probability:8.1%}  {label}" for label, probability in predictions]
