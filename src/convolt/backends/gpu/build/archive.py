"""The built kernels as one committed file, so that a checkout needs no Slang unless it changes them.

`python -m convolt.backends.gpu.build --archive` writes it anew, and a test holds it to the sources.
"""

from __future__ import annotations

import functools
import io
import json
import tarfile
from typing import Any

from convolt.atomic import atomic_file
from convolt.backends.gpu.sources import LIBRARY_FOLDER, MANIFEST, SOURCE_FOLDER, Variant

ARCHIVE = SOURCE_FOLDER / "built.tar.xz"

Built = tuple[dict[str, Any], dict[str, bytes]]  # a variant's entry in the manifest, and its code by language


def archived(variant: Variant) -> Built | None:
    """Returns the variant as it was built, unless its sources have changed since."""
    files, manifest = _contents()
    entry = manifest.get(variant.name)
    if entry is None or entry["digest"] != variant.digest:
        return None
    return entry, {language: files[f"{variant.name}.{language}"] for language in entry["languages"]}


def write_archive() -> None:
    """Packs the library folder. Equal kernels give an equal file, as it holds no times or owners."""
    paths = sorted(
        LIBRARY_FOLDER.iterdir(), key=lambda path: (path.suffix, path.name)
    )  # like packs with like
    with atomic_file(ARCHIVE) as file, tarfile.open(fileobj=file, mode="w:xz", preset=9) as archive:
        for path in paths:
            member, content = tarfile.TarInfo(path.name), path.read_bytes()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@functools.cache
def _contents() -> tuple[dict[str, bytes], dict[str, Any]]:
    if not ARCHIVE.exists():
        return {}, {}
    with tarfile.open(ARCHIVE) as archive:
        files = {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    return files, json.loads(files[MANIFEST.name])
