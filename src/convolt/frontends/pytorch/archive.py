"""Reads the .pt2 files of `torch.export.save`."""

from __future__ import annotations

import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from convolt.errors import FileError, UnsupportedError, UsageError


class Archive(NamedTuple):
    module: Any
    examples: tuple[Any, ...]


def read_archive(path: Path) -> Archive:
    """Has PyTorch load the file, which may run code that it holds."""
    if find_spec("torch") is None:
        raise UsageError(f"reading {path.name} needs PyTorch: install convolt[torch]")
    import torch

    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):  # for which PyTorch would log a traceback
                raise ValueError("it is no whole zip archive")
            file.seek(0)
            exported = torch.export.load(file)
    except Exception as error:  # PyTorch raises many kinds for a damaged file
        cause = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0]
        raise FileError(f"cannot read {path} as an exported program: {cause}") from error
    if not exported.example_inputs or exported.example_inputs[1]:
        raise UnsupportedError(f"{path.name} must be exported with example inputs, all of them positional")
    examples = tuple(x.cpu() if torch.is_tensor(x) else x for x in exported.example_inputs[0])
    return Archive(exported.module(), examples)
