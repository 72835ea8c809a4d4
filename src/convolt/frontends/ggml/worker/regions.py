"""The worker's mappings of the memory that it shares with the program."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from convolt.errors import OutOfMemoryError
from convolt.frontends.ggml.worker.protocol import GRANULE, Request

_MAP_FIXED = 0x10  # on Linux and on macOS
_PREFAULT_GRANULES = 1024  # at a time, as each piece must win the interpreter's lock again


class SharedRegion:
    """One of ggml's buffers or a graph's description, followed by how often each granule was written."""

    def __init__(self, request: Request, program_id: int) -> None:
        self.id, self.size = request.region, request.amount
        granules = -(-self.size // GRANULE)
        mapped_size = granules * (GRANULE + 8)
        self.bytes: NDArray[np.uint8]
        if sys.platform == "win32":
            named = mmap.mmap(-1, mapped_size, tagname=f"convolt-{program_id}-{self.id}")
            self.bytes = np.frombuffer(named, np.uint8)
        else:
            address = _map(request.descriptor, mapped_size)
            memory = (ctypes.c_uint8 * mapped_size).from_address(address)
            weakref.finalize(memory, _libc().munmap, address, mapped_size)
            self.bytes = np.frombuffer(memoryview(memory), np.uint8)
        self.is_in_file = False
        self._write_counts = self.bytes[granules * GRANULE :].view(np.uint64)
        self._is_prefaulted = np.zeros(granules, bool)

    def count_writes(self, offset: int, size: int) -> int:
        return int(self._write_counts[_granules(offset, size)].sum())

    def mark_written(self, offset: int, size: int) -> None:
        self._write_counts[_granules(offset, size)] += 1

    def prefault(self) -> None:
        """Maps the pages that the program has filled since the last call, by reading a byte of each."""
        fresh = (self._write_counts != 0) & ~self._is_prefaulted
        self._is_prefaulted |= fresh
        for first, end in np.flatnonzero(np.diff(fresh, prepend=False, append=False)).reshape(-1, 2):
            for start in range(first, end, _PREFAULT_GRANULES):
                stop = min(start + _PREFAULT_GRANULES, end)
                self.bytes[start * GRANULE : stop * GRANULE : mmap.PAGESIZE].max()

    def move_to_file(self, descriptor: int | None) -> None:
        """The file takes the memory's place at the same address, so arrays over it stay right."""
        self._is_prefaulted[:] = self.is_in_file = True
        _map(descriptor, self.bytes.size, self.bytes.ctypes.data)


class Regions(dict[int, SharedRegion]):
    def __missing__(self, region: int) -> NoReturn:
        raise OutOfMemoryError("the worker could not map one of the program's buffers")


def _granules(offset: int, size: int) -> slice:
    return slice(offset // GRANULE, -(-(offset + size) // GRANULE))


def _map(descriptor: int | None, size: int, address: int | None = None) -> int:
    """Python's own mmap takes no address, and holds its file open, which would keep memory after a move."""
    if descriptor is None:
        raise OSError("too many files are open")
    flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
    mapped: int = _libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(f"cannot map a buffer: {os.strerror(ctypes.get_errno())}")
    return mapped


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc
