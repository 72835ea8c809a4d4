"""Finds the files that the user's names, folders and patterns stand for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convolt.errors import FileError

_WILDCARD = re.compile(r"[*?[]")


class InputFile(NamedTuple):
    path: Path
    subfolder: Path = Path()  # below the fixed start of its pattern; its result goes there too
    is_named: bool = True  # rather than found in a folder or by a pattern


class Found(NamedTuple):
    inputs: list[InputFile]
    others: list[Path]  # in those folders and patterns, but not wanted


def find_inputs(arguments: Sequence[str], is_wanted: Callable[[Path], bool], kind: str) -> Found:
    """Returns each file once, in the order given. A folder stands for the wanted files directly in it.

    A file that is named is taken whatever its name, and even if it is missing: reading it will say so.
    """
    inputs: dict[tuple[str, str], InputFile] = {}
    others: list[Path] = []
    for argument in arguments:
        files = list(_expand(argument))
        wanted = [file for file in files if file.is_named or is_wanted(file.path)]
        if not wanted:
            raise FileError(f"{argument} {'matches' if is_pattern(argument) else 'holds'} no {kind}")
        others += [file.path for file in files if not (file.is_named or is_wanted(file.path))]
        for file in wanted:
            inputs.setdefault(_entry(file.path), file)
    return Found(
        list(inputs.values()), [path for path in dict.fromkeys(others) if _entry(path) not in inputs]
    )


def is_pattern(argument: str) -> bool:
    return bool(_WILDCARD.search(argument)) and not os.path.lexists(argument)


def _entry(path: Path) -> tuple[str, str]:
    """Returns a key for a file that is the same however its folder is spelled.

    A link to a file has another key, and so gets its own result.
    """
    return os.path.realpath(path.parent), os.path.normcase(path.name)


def _expand(argument: str) -> Iterator[InputFile]:
    if is_pattern(argument):
        yield from _matches(argument)
    elif os.path.isdir(argument):  # noqa: PTH112 (Path's can raise)
        yield from (InputFile(path, is_named=False) for path in _files_in(Path(argument)))
    else:
        yield InputFile(Path(argument))


def _matches(pattern: str) -> Iterator[InputFile]:
    start, rest = _split(pattern)
    files: set[Path] = set()
    for name in glob.iglob(rest, root_dir=start, recursive=True):  # noqa: PTH207 (Path's takes hidden files)
        path = start / name
        if not os.path.isdir(path):  # noqa: PTH112
            files.add(path)
        elif "**" not in rest:  # which matches the folder's files by itself
            files.update(_files_in(path))
    for path in sorted(files, key=_counting_order):
        subfolder = path.parent.relative_to(start)
        yield InputFile(path, Path() if ".." in subfolder.parts else subfolder, is_named=False)


def _split(pattern: str) -> tuple[Path, str]:
    """Splits a pattern into its starting folder, whose name may have brackets, and the rest."""
    *folders, last = Path(os.path.expanduser(pattern)).parts  # noqa: PTH111 (Path's can raise)
    start = Path()
    while folders and not is_pattern(str(start / folders[0])):
        start /= folders.pop(0)
    return start, str(Path(*folders, last))


def _files_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}") from error
    paths = (folder / name for name in names)
    return sorted((path for path in paths if not os.path.isdir(path)), key=_counting_order)  # noqa: PTH112


def _counting_order(path: Path) -> tuple[list[str | int], str]:
    """Returns a sort key that reads digits as numbers, so that 2.png comes before 10.png."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)
