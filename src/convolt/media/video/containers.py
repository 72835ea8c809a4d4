"""Opens video files for reading, and refuses those that are cut short."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from convolt.errors import FileError
from convolt.input_limits import FRAME_PIXELS
from convolt.media.ffmpeg import open_input

if TYPE_CHECKING:
    from av.container import InputContainer

_DEMUXERS = "mov,matroska,avi"  # FFmpeg's others include playlists, which open further files and URLs
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def size_bound() -> dict[str, str]:
    """Gives the option with which a decoder refuses frames that are too large."""
    return {"max_pixels": str(FRAME_PIXELS.most)}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read the video into `FileError`."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise FileError(f"cannot read {path}: it is damaged, or no video of a known format") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    with reading(path):
        file = path.open("rb")
    with file:
        with reading(path):
            size, promised = os.fstat(file.fileno()).st_size, _promised_bytes(file)
            demuxing = {"format_whitelist": _DEMUXERS}
            container = open_input(file, options=size_bound(), container_options=demuxing)
        with container:
            # FFmpeg takes the end of such a file for the end of the video.
            last = [entries[-1] for stream in container.streams if len(entries := stream.index_entries)]
            if size < max([promised, *(entry.pos + entry.size for entry in last)]):
                raise FileError(f"cannot read {path}: it is cut short")
            yield container


def _promised_bytes(file: BinaryIO) -> int:
    """Reads the length that a Matroska or AVI file gives itself. A live recording gives none, and gets 0."""
    head = file.read(256)
    file.seek(0)
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 2**32 - 1 else length
    if head.startswith(_EBML) and (rest := head.partition(_SEGMENT)[2]):
        digits = 9 - rest[0].bit_length()  # leading zeros say how many bytes the number has
        unknown = 2 ** (7 * digits) - 1
        length = int.from_bytes(rest[:digits], "big") & unknown
        return 0 if length == unknown else len(head) - len(rest) + digits + length
    return 0
