"""Decides where results are saved, and finds whatever is wrong with that before the work starts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convolt.batch.inputs import InputFile
from convolt.batch.task import FileJob
from convolt.errors import FileError, UsageError

_FILE_TYPE = re.compile(
    r"\.([a-z]{2}|[a-z][a-z0-9]{2,4})$", re.IGNORECASE
)  # ".mp4", but not ".x4" or ".2024"


@dataclass(frozen=True)
class Naming:
    """How a command names its results."""

    output: str | None  # a file or a folder; without one, results go in the current folder
    tag: str  # what names gain when there is no `output`
    file_format: str | None = None  # as the user asked
    default: str | None = None  # without either, results keep their photos' formats
    pictures: bool = True
    arrays: bool = False

    def file_name(self, source: Path) -> str:
        own = source.suffix if source.suffix.lower() in self._formats() else ".png"
        return source.stem + (self.tag if self.output is None else "") + (self._suffix() or own)

    def check_file(self, target: Path) -> None:
        from convolt.media.writing import check_format

        formats, suffix = self._formats(), self._suffix()
        if self.file_format and formats.get(target.suffix.lower()) != formats[suffix]:
            raise UsageError(f"--format {self.file_format} does not fit the name {self.output}")
        if target.suffix.lower() not in formats:
            if not self.pictures:
                raise UsageError(f"the output is a .npy file or a folder, not {target}")
            check_format(target)

    def _formats(self) -> Mapping[str, object]:
        from convolt.media.writing import FORMATS

        return {**(FORMATS if self.pictures else {}), **({".npy": "array"} if self.arrays else {})}

    def _suffix(self) -> str:
        chosen = self.file_format or self.default
        suffix = "." + chosen.lower().removeprefix(".") if chosen else ""
        if suffix and suffix not in self._formats():
            raise UsageError(f"the format is {'npy, ' * self.arrays}png, jpg, webp or tif, not {chosen!r}")
        return suffix


class BatchPlan(NamedTuple):
    jobs: list[FileJob]
    finished: list[Path]  # inputs whose results exist
    earlier_results: list[Path]  # among the inputs, and left out


def plan(inputs: Sequence[InputFile], naming: Naming, skip_existing: bool) -> BatchPlan:
    targets = _targets(inputs, naming)
    identities = {file.path: _identity(file.path) for file in inputs}
    by_identity = {identity: path for path, identity in identities.items() if identity}
    earlier = {file.path for file in inputs if _lies_among_results(file, targets[file.path], naming)}

    # Such a file is most likely an earlier result, but only the user knows. It is never written over.
    for source, target in targets.items():
        other = by_identity.get(_identity(target) or (-1, -1))
        if other is not None and identities[other] != identities[source]:
            if not skip_existing:
                raise UsageError(
                    f"{target} is an input, and is not written over with the result of {source}; "
                    "choose another output, or keep earlier results with --skip-existing"
                )
            earlier.add(other)

    jobs, finished = [], []
    written_by: dict[str, Path] = {}
    for source, target in targets.items():
        if source in earlier:
            continue
        if identities[source] and _identity(target) == identities[source]:
            raise _is_an_input(target)
        name = str(target) if sys.platform == "linux" else str(target).casefold()
        if written_by.setdefault(name, source) != source:
            raise UsageError(f"{written_by[name]} and {source} would both be saved as {target}")
        if skip_existing and os.path.isfile(target) and target.stat().st_size:  # noqa: PTH113 (Path's can raise)
            finished.append(source)
        elif _identity(target) in by_identity:
            raise _is_an_input(target)
        else:
            jobs.append(FileJob(source, target))
    return BatchPlan(jobs, finished, [file.path for file in inputs if file.path in earlier])


def _targets(inputs: Sequence[InputFile], naming: Naming) -> dict[Path, Path]:
    if naming.output is None or is_folder_name(naming.output):
        folder = Path(naming.output or "")
        targets = {file.path: folder / file.subfolder / naming.file_name(file.path) for file in inputs}
    elif len(inputs) > 1:
        example = Path(naming.output).stem
        raise UsageError(f"several inputs need a folder for their results, such as -o {example}/")
    else:
        target = Path(naming.output)
        naming.check_file(target)
        folder, targets = target.parent, {inputs[0].path: target}
    prepare_folder(folder)  # before any comparison, since "new/../photo.png" leads nowhere until then
    return targets


def _lies_among_results(file: InputFile, target: Path, naming: Naming) -> bool:
    """Says whether a folder or pattern has swept up a result that an earlier run saved."""
    if file.is_named:
        return False
    folder = Path(os.path.realpath(file.path.parent))
    is_beside_its_target = folder == Path(os.path.realpath(target.parent))
    if naming.output is None:
        return is_beside_its_target and file.path.stem.endswith(naming.tag)
    passed_through = [folder, *folder.parents][: len(file.subfolder.parts)]
    return Path(os.path.realpath(naming.output)) in passed_through


def is_folder_name(output: str) -> bool:
    """Says whether an output is a folder: one that exists, or any name that does not end like a file's."""
    return os.path.isdir(output) or bool(output and not _FILE_TYPE.search(output))  # noqa: PTH112


def prepare_target(target: Path, sources: Sequence[Path]) -> None:
    """Makes the folder for one result of many sources, and refuses a target that is one of them."""
    prepare_folder(target.parent)
    if (identity := _identity(target)) and identity in map(_identity, sources):
        raise _is_an_input(target)


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write in {folder}: permission denied")


def _is_an_input(target: Path) -> UsageError:
    return UsageError(f"{target} is an input, and is not written over; choose another output")


def _identity(path: Path) -> tuple[int, int] | None:
    """Returns a key that every name of a file shares, links included, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
