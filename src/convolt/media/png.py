"""Writes PNG files, in bands of rows that are filtered and compressed on all cores.

Each band is a run of deflate blocks that ends on a byte and refers to no other band, so together they are one
ordinary zlib stream.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from convolt.cores import in_bands
from convolt.media.picture import Pixels

Bytes = NDArray[np.uint8]
Chunk = tuple[bytes, bytes]  # its type and its data

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_ADLER_MODULUS = 65521
_TRIAL_BYTES = 2**16  # of a band, on which its filter and its compressor are chosen
_WORTH_THE_WAIT = 0.92  # the share of ISA-L's size at which zlib, several times slower, is taken
_FLAT = 0.1  # the share of its size that a drawing compresses to


def write_png(file: BinaryIO, pixels: Pixels, chunks: Iterable[Chunk] = ()) -> None:
    """Writes uint8 or uint16 pixels of grey or RGB, with any alpha last. `chunks` go before the pixels."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBxxx", width, height, 8 * pixels.itemsize, _COLOUR_TYPES[channels])
    data = ((b"IDAT", piece) for piece in compressed_rows(pixels))
    file.write(SIGNATURE)
    for kind, contents in (b"IHDR", header), *chunks, *data, (b"IEND", b""):
        write_chunk(file, kind, contents)


def write_chunk(file: BinaryIO, kind: bytes, contents: bytes) -> None:
    checksum = isal_zlib.crc32(contents, isal_zlib.crc32(kind))
    file.writelines([struct.pack(">I", len(contents)), kind, contents, struct.pack(">I", checksum)])


def compressed_rows(pixels: Pixels) -> list[bytes]:
    """Returns the zlib stream of a picture's filtered rows, in pieces."""
    bands = in_bands(lambda rows: _compressed_band(pixels, rows), len(pixels), pixels[0].nbytes)
    low, high = 1, 0  # Adler-32's two sums, which can be had from each band's own
    for band in bands:
        high = (high + (band.adler >> 16) + band.length * (low - 1)) % _ADLER_MODULUS
        low = (low + (band.adler & 0xFFFF) - 1) % _ADLER_MODULUS
    pieces = [band.blocks for band in bands]
    pieces[0] = _ZLIB_HEADER + pieces[0]
    pieces[-1] += _LAST_BLOCK + struct.pack(">HH", high, low)
    return pieces


class _Band(NamedTuple):
    blocks: bytes
    length: int  # before it was compressed
    adler: int


def _compressed_band(pixels: Pixels, rows: slice) -> _Band:
    _, width, channels = pixels.shape
    # With the row above and a column to the left, which are zeros outside the picture.
    framed = np.zeros((rows.stop - rows.start + 1, width + 1, channels), pixels.dtype.newbyteorder(">"))
    framed[0 if rows.start else 1 :, 1:] = pixels[max(rows.start - 1, 0) : rows.stop]
    data, step = framed.reshape(len(framed), -1).view(np.uint8), channels * pixels.itemsize

    tried_rows = max(_TRIAL_BYTES // data.shape[1], 1) + 1
    tried = data[max(len(data) - tried_rows, 0) // 2 :][:tried_rows]
    sizes = [len(_quickly(_filtered(tried, step, kind))) for kind in range(len(_PREDICTORS))]
    kind = sizes.index(min(sizes))
    slower = _by_searching if sizes[kind] < _FLAT * tried.size else _by_runs
    pays = len(slower(_filtered(tried, step, kind))) < _WORTH_THE_WAIT * sizes[kind]

    filtered = _filtered(data, step, kind)
    blocks = slower(filtered) if pays else _quickly(filtered)
    return _Band(blocks, filtered.size, isal_zlib.adler32(filtered.data))


def _quickly(data: Bytes) -> bytes:
    return _blocks(isal_zlib.compressobj(2, wbits=-15), data)


def _by_runs(data: Bytes) -> bytes:
    """Suits smooth photos, in which a short match takes more bits than the bytes that it stands for."""
    return _blocks(zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE), data)


def _by_searching(data: Bytes) -> bytes:
    """Suits drawings, whose long matches also make the search quick."""
    return _blocks(zlib.compressobj(6, wbits=-15), data)


def _blocks(compressor: Any, data: Bytes) -> bytes:
    blocks: bytes = compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
    return blocks


def _filtered(framed: Bytes, step: int, kind: int) -> Bytes:
    """Gives each row as its filter's number and then its bytes less their predictions.

    A pixel is `step` bytes.
    """
    own, left, above, corner = framed[1:, step:], framed[1:, :-step], framed[:-1, step:], framed[:-1, :-step]
    rows = np.empty((len(own), own.shape[1] + 1), np.uint8)
    rows[:, 0] = kind
    np.subtract(own, _PREDICTORS[kind](left, above, corner), out=rows[:, 1:])
    return rows


def _paeth(left: Bytes, above: Bytes, corner: Bytes) -> Bytes:
    """Picks the neighbour nearest to `left + above - corner`, by arithmetic, as `np.where` is far slower."""
    across, down = np.subtract(above, corner, dtype=np.int16), np.subtract(left, corner, dtype=np.int16)
    from_corner, from_left, from_above = abs(across + down), abs(across), abs(down)
    other = corner + (above - corner) * (from_above <= from_corner)
    nearest: Bytes = other + (left - other) * (from_left <= np.minimum(from_above, from_corner))
    return nearest


# PNG's five filters, by their numbers.
_PREDICTORS: tuple[Callable[[Bytes, Bytes, Bytes], Any], ...] = (
    lambda left, above, corner: 0,
    lambda left, above, corner: left,
    lambda left, above, corner: above,
    lambda left, above, corner: (left & above) + ((left ^ above) >> 1),  # their mean, without a carry
    _paeth,
)
