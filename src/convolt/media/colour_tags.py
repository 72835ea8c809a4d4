"""Reads the code points with which AVIF and PNG files name their colours, as videos do. Pillow drops them."""

from __future__ import annotations

import struct
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convolt.media.picture import Picture

_PNG_SIGNATURE_BYTES = 8


class ColourTags(NamedTuple):
    primaries: int
    transfer: int


def tags_of_png(path: Path) -> ColourTags | None:
    with path.open("rb") as file:
        file.seek(_PNG_SIGNATURE_BYTES)
        while len(header := file.read(8)) == 8:
            length, kind = struct.unpack(">I4s", header)
            if kind == b"IDAT":
                break
            if kind == b"cICP":
                return ColourTags(*file.read(2))
            file.seek(length + 4, 1)
    return None


def tags_of_avif(path: Path) -> ColourTags:
    from convolt.media.ffmpeg import open_input

    with path.open("rb") as file, open_input(file, format="mov") as container:
        stream = container.streams.video[0].codec_context
        return ColourTags(int(stream.color_primaries), int(stream.color_trc))


def without_tags(picture: Picture, tags: ColourTags, path: Path) -> Picture:
    """Converts HDR and wide colours to sRGB, since few of the formats that we write can name them."""
    from convolt.media.clip import notice
    from convolt.media.clip_colours import Colours

    colours = Colours(*tags)
    if not colours.is_hdr and (picture.profile or not colours.is_wide):
        return picture
    if colours.is_hdr:
        notice(path, "its HDR is tone-mapped to sRGB")
    rgb = np.ascontiguousarray(np.broadcast_to(picture.colour, (picture.height, picture.width, 3)))
    return replace(picture, colour=colours.srgb_converter()(rgb), profile=None)
