"""Extends a command's work on pictures to videos and animations, which are saved as they are computed."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convolt.atomic import atomic_file
from convolt.batch.targets import prepare_folder
from convolt.batch.task import FileJob, Result, Task
from convolt.models.model import Model, Progress
from convolt.runtime.inspection.profile import Profile

if TYPE_CHECKING:
    from convolt.media.clip import Clip, Frame


class FrameTask(Task, ABC):
    """A task that can also be applied to each frame of a clip."""

    @abstractmethod
    def over_frames(self, model: Any, clip: Clip) -> Clip:
        """Describes the clip of results. Nothing is computed until its frames are read."""


@dataclass
class WithClips(Task):
    """Streams videos and animations through a task, and leaves pictures to the task itself."""

    task: FrameTask
    codec: str | None
    is_remote: bool  # a cluster's worker cannot reach the target, and returns the file's bytes

    def refusal(self, model: Model) -> str | None:
        return self.task.refusal(model)

    def read(self, source: Path) -> Any:
        from convolt.media.clip_files import is_clip, open_clip

        return open_clip(source) if is_clip(source) else self.task.read(source)

    def compute(self, model: Any, data: Any, job: FileJob, progress: Progress) -> Result:
        from convolt.media.clip import Clip
        from convolt.media.clip_files import CLIP_SUFFIXES, write_clip

        assert job.target is not None
        if not isinstance(data, Clip):
            return self.task.compute(model, data, job, progress)
        if job.target.suffix.lower() not in CLIP_SUFFIXES:
            return self.task.compute(model, self.task.read(job.source), job, progress)
        made = self.task.over_frames(model, data)
        counted = replace(made, frames=lambda: _counted(made, progress))
        if self.is_remote:
            write_clip(counted, memory := io.BytesIO(), job.target, self.codec, self.task.quality)
            return memory.getvalue()
        prepare_folder(job.target.parent)
        with atomic_file(job.target) as file:
            write_clip(counted, file, job.target, self.codec, self.task.quality)
        return None

    def profile(self, model: Any, data: Any, job: FileJob) -> Profile:
        from convolt.media.clip import Clip
        from convolt.media.reading import as_picture

        if isinstance(data, Clip):
            with closing(data.frames()) as frames:
                data = as_picture(next(frames).pixels)
        return self.task.profile(model, data, job)

    def encode(self, result: Result, job: FileJob) -> list[str] | bytes | None:
        return self.task.encode(result, job)


def _counted(clip: Clip, progress: Progress) -> Generator[Frame]:
    progress(0, clip.count)
    with closing(clip.frames()) as frames:
        for done, frame in enumerate(frames, 1):
            progress(done, max(done, clip.count) if clip.count else 0)
            yield frame
