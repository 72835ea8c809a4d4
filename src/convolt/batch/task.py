"""Describes what a command does to one file, apart from where and when that happens."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convolt.errors import Error, FileError, UsageError
from convolt.models.loading import load_model
from convolt.models.model import Model, Progress
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.profile import Profile

if TYPE_CHECKING:
    from convolt.media.picture import Picture

# Lines are printed, an array is saved as .npy, and a picture in the format that its target's name says.
# Bytes are saved as they are, and None stands for a result that the task has saved itself.
Result: TypeAlias = "list[str] | NDArray[Any] | Picture | bytes | None"


class FileJob(NamedTuple):
    source: Path
    target: Path | None = None  # None if the result is printed

    def check_fits(self, height: int, width: int) -> None:
        """Raises if the target's format cannot hold a picture of this size, before it is computed."""
        from convolt.media.writing import check_format

        assert self.target is not None
        check_format(self.target, max(height, width))


class Task(ABC):
    """A command's work on one file. A subclass holds the command's options.

    It is pickled for a cluster, and called from any thread.
    """

    step_name: ClassVar[str] = "steps"  # what `compute` counts, if it reports progress
    quality: int | None = None  # of lossy pictures

    @abstractmethod
    def refusal(self, model: Model) -> str | None:
        """Says why this is the wrong model, in words that follow "which", or returns None."""

    def read(self, source: Path) -> Any:
        """Reads a file into the `data` that `compute` gets, while the device is busy with another."""
        from convolt.media.reading import read_picture

        return read_picture(source)

    def reduce(self, model: Any, data: Any) -> Any:
        """Does work for `compute` that needs the model's settings but not its device, on a reading thread.

        `compute` takes the data from before this step too.
        """
        return data

    def batch_size(self, model: Any, files: int) -> int:
        """Says how many of so many files `compute_batch` is to take at a time. With 1, it is not called."""
        return 1

    def compute_batch(self, model: Any, data: Sequence[Any], size: int) -> Sequence[Result]:
        """Runs the model on up to `size` files at once. After an error, they are computed one by one."""
        raise NotImplementedError

    @abstractmethod
    def compute(self, model: Any, data: Any, job: FileJob, progress: Progress) -> Result:
        """Runs the model on one file. An error is blamed on that file, so check options earlier."""

    def profile(self, model: Any, data: Any, job: FileJob) -> Profile:
        profile: Profile = model.profile(data)
        return profile

    def encode(self, result: Result | bytes, job: FileJob) -> list[str] | bytes | None:
        if result is None or isinstance(result, list | bytes):
            return result
        from convolt.media.writing import FORMATS, LOSSY_QUALITY

        assert job.target is not None
        stream = io.BytesIO()
        if isinstance(result, np.ndarray):
            np.save(stream, result)
        else:
            job.check_fits(result.height, result.width)
            FORMATS[job.target.suffix.lower()].save(result, stream, self.quality or LOSSY_QUALITY)
        return stream.getvalue()


class ResizingTask(Task):
    """A task whose model is a `PictureModel`. Pictures are resized for it as they are read."""

    def read(self, source: Path) -> Any:
        from convolt.media.reading import as_shown

        return as_shown(source)

    def reduce(self, model: Any, data: Any) -> Any:
        return model.resized_as_it_is(data)


@dataclass(frozen=True)
class ModelChoice:
    """The arguments of `load_model`, kept so that each worker can load the model for itself."""

    source: str
    device: str = "auto"
    precision: str | None = None
    max_memory: str | None = None

    def on(self, device: str) -> ModelChoice:
        return replace(self, device=device)

    def load(self) -> Model:
        return load_model(self.source, self.device, self.precision, self.max_memory)

    def load_for(self, task: Task) -> Model:
        model = self.load()
        if refusal := task.refusal(model):
            raise self.wrong(model, refusal)
        return model

    def wrong(self, model: Model, refusal: str) -> UsageError:
        return UsageError(f"{self.source} holds {model.name}, which {refusal}")


def describe(model: Model) -> str:
    return (
        f"{model.name} on {model.device} ({open_device(model.device).info.description}) at {model.precision}"
    )


def as_error(error: Exception) -> Error:
    """Turns whatever a file raised into one of our errors, so that one strange file cannot end a batch."""
    if isinstance(error, Error):
        return type(error)(str(error))  # without the traceback, whose frames hold the picture
    if isinstance(error, MemoryError):
        return Error("there is not enough memory")
    if isinstance(error, OSError) and error.strerror:
        return FileError(error.strerror)
    return Error(f"unexpected {type(error).__name__}: {error}")
