"""Finds the inputs of the commands that take videos and animations beside photos, and names their results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import typer

from convolt.batch.clip_task import FrameTask, WithClips
from convolt.batch.inputs import InputFile
from convolt.batch.targets import Naming, is_folder_name
from convolt.cli.batches import inputs_in, planned_jobs, run_jobs
from convolt.cli.options import BatchOptions
from convolt.cli.terminal import notify
from convolt.errors import UsageError

MediaArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...", help="Pictures, videos, animations, folders, or patterns like '**/*.jpg'."
    ),
]
CodecOption = Annotated[
    str | None,
    typer.Option(
        "--codec",
        metavar="h264|hevc|av1|vp9|prores|ffv1",
        help="Of videos. By default h264, or one that fits the format and keeps 10 bits and alpha.",
    ),
]


@dataclass(frozen=True)
class _ClipNaming(Naming):
    """Names results as `Naming` does, but gives those of clips the suffixes that were chosen for them."""

    suffixes: Mapping[Path, str] = field(default_factory=dict)

    def file_name(self, source: Path) -> str:
        name = Path(super().file_name(source))
        return name.stem + self.suffixes.get(source, name.suffix)

    def check_file(self, target: Path) -> None:
        if not self.suffixes:
            super().check_file(target)


def save_each_with_clips(
    task: FrameTask,
    arguments: Sequence[str],
    naming: Naming,
    codec: str | None,
    skip_existing: bool,
    source: str,
    options: BatchOptions,
    makes_alpha: bool = False,
) -> None:
    """Runs a task over pictures, videos and animations, with the model that `source` names."""
    from convolt.media.clip_files import CLIP_SUFFIXES, is_clip, is_video_name
    from convolt.media.reading import is_picture_name
    from convolt.media.video.codecs import CONTAINERS, named_codec
    from convolt.media.writing import FORMATS

    asked = _asked_suffix(naming)
    if asked in CONTAINERS or not asked or asked == ".gif":
        found = inputs_in(arguments, lambda p: is_picture_name(p) or is_video_name(p), "pictures or videos")
    else:  # whoever asks a folder for pictures does not mean its videos
        found = inputs_in(arguments, is_picture_name, "pictures")
    clips = [file.path for file in found if is_clip(file.path)]
    suffixes = {path: suffix for path in clips if (suffix := _suffix(path, asked, naming, makes_alpha))}
    is_for_clips_only = clips and asked in CLIP_SUFFIXES and asked not in FORMATS
    file_format = None if is_for_clips_only else naming.file_format
    naming = _ClipNaming(**vars(replace(naming, file_format=file_format)), suffixes=suffixes)

    jobs = planned_jobs(_without_clashes(found, naming), naming, skip_existing)
    videos = [job.target for job in jobs if job.target and job.target.suffix.lower() in CONTAINERS]
    if codec is not None:
        if jobs and not videos:
            raise UsageError("--codec is for videos, and no result is one")
        for target in videos:
            named_codec(codec, target)
    if jobs:
        chosen = WithClips(task, codec, options.ray is not None) if clips else task
        run_jobs(chosen, jobs, source, options, suffixes)


def _asked_suffix(naming: Naming) -> str:
    """Gives the suffix that the user chose, with the output's name or with --format, or an empty string."""
    from convolt.media.clip_files import CLIP_SUFFIXES

    chosen = "." + naming.file_format.lower().removeprefix(".") if naming.file_format else ""
    if naming.output is None or is_folder_name(naming.output):
        return chosen
    named = Path(naming.output).suffix.lower()
    if chosen and named in CLIP_SUFFIXES and chosen != named:
        raise UsageError(f"--format {naming.file_format} does not fit the name {naming.output}")
    return named or chosen


def _suffix(clip: Path, asked: str, naming: Naming, makes_alpha: bool) -> str | None:
    """Chooses the suffix of a clip's result, or None if only a still of its first frame is wanted."""
    from convolt.media.clip_files import CLIP_SUFFIXES, is_video_name

    own = clip.suffix if clip.suffix.lower() in CLIP_SUFFIXES else None
    if asked in CLIP_SUFFIXES:
        return asked
    if not is_video_name(clip):
        if asked:
            notify(f"{clip}: only its first frame is used, as {asked} holds no animation")
            return None
        return f".{naming.default}" if naming.default else own or ".png"
    if asked:
        raise UsageError(f"the result of {clip} is one of {', '.join(CLIP_SUFFIXES)}, not {asked}")
    if makes_alpha and clip.suffix.lower() not in (".mov", ".mkv", ".webm"):
        return ".mov"
    return own or ".mp4"


def _without_clashes(found: Sequence[InputFile], naming: Naming) -> list[InputFile]:
    """Leaves out the videos of a folder that would stop its pictures from being saved."""
    from convolt.media.clip_files import is_video_name

    if all(is_video_name(file.path) for file in found):
        return list(found)
    targets = [(Path(naming.output or "") / f.subfolder / naming.file_name(f.path)).resolve() for f in found]
    uses = Counter(targets)
    kept = []
    for file, target in zip(found, targets, strict=True):
        clashes = uses[target] > 1 or target == file.path.resolve()
        if clashes and is_video_name(file.path) and not file.is_named:
            notify(f"skipping {file.path}: its result's name {target.name} is taken")
        else:
            kept.append(file)
    return kept
