"""The bytes of constants on the host: held once at most, and only for as long as nothing else has them."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from convolt.errors import FileError, UsageError
from convolt.forks import unlocked_after_fork
from convolt.formats.codecs import decode
from convolt.formats.dtypes import DType
from convolt.recent import Recent

Bytes = NDArray[np.uint8]
Fetch = Callable[[], NDArray[Any]]

_SIGN = 0x8000  # of a half

_snapshots: weakref.WeakValueDictionary[Hashable, HostBytes] = weakref.WeakValueDictionary()
_borrowable: ContextVar[Set[Hashable]] = ContextVar("borrowable", default=frozenset())

# By key, so that planning another shape reads no constant again.
_peaks: Recent[Hashable, float] = Recent(2**16)
_peaks_lock = unlocked_after_fork(threading.Lock())


class BorrowedArrayChanged(UsageError):
    """An array that `borrowing` let a trace use without a copy has been written to since."""


class HostBytes:
    """A constant's bytes, or the means to get them. Equal keys stand for equal bytes.

    `fetch` gives a dense array, which nobody writes to while the key is in use. It may be called many times,
    or never if a device has the constant already.
    """

    def __init__(
        self,
        key: Hashable,
        nbytes: int,
        fetch: Fetch | None,
        held: Bytes | None = None,
        *,
        is_computed: bool = False,
    ) -> None:
        self.key = key
        self.nbytes = nbytes
        self.is_computed = is_computed  # so that fetching it is work for a core
        self._fetch = fetch
        self._held = held

    @staticmethod
    def snapshot(array: NDArray[Any]) -> HostBytes:
        """The array as it is now. Arrays with equal bytes share one copy."""
        data = _flat(array)
        key = _fingerprint(data)
        if (known := _snapshots.get(key)) is not None:
            return known
        if key in _borrowable.get():
            return HostBytes(key, data.nbytes, lambda: _unchanged_copy(data, key))
        own = data.copy() if array.flags.c_contiguous else data
        made = _snapshots[key] = HostBytes(key, data.nbytes, None, own)
        return made

    @staticmethod
    def owning(array: NDArray[Any]) -> HostBytes:
        """Takes over an array that nobody will write to, without a copy."""
        data = _flat(array)
        return HostBytes(_fingerprint(data), data.nbytes, None, data)

    @staticmethod
    def from_file(array: NDArray[Any], read_again: Fetch, path: Path) -> HostBytes:
        """Takes over an array that was read from a file, and holds it until `release`."""
        data = _flat(array)
        key = _fingerprint(data)

        def fetch() -> Bytes:
            again = _flat(read_again())
            if _fingerprint(again) != key:
                raise FileError(f"{path} was overwritten after it was loaded; load it again")
            return again

        return HostBytes(key, data.nbytes, fetch, data)

    def read(self) -> Bytes:
        if (held := self._held) is not None:
            return held
        assert self._fetch is not None
        return _flat(self._fetch())

    def release(self) -> None:
        """Lets go of whatever can be fetched again. It is called once a device holds the constant."""
        if self._fetch is not None:
            self._held = None

    def peak(self, dtype: DType) -> float:
        """The largest magnitude among its values, or infinity if one of them is NaN."""
        name = (self.key, dtype.name)
        if (peak := _peaks.get(name)) is None:
            self._held = data = self.read()  # it is about to be uploaded too
            values = (
                data.view(dtype.numpy) if dtype.numpy else decode(data.reshape(-1, dtype.block_bytes), dtype)
            )
            if (
                values.dtype == np.float16
            ):  # NumPy compares halves slowly, but their bits are in the same order
                negative = int(values.view(np.uint16).max(initial=0)) - _SIGN
                values = np.array([max(negative, values.view(np.int16).max(initial=0))], np.uint16).view(
                    np.float16
                )
            peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
            peak = math.inf if math.isnan(peak) else peak
            with _peaks_lock:
                _peaks[name] = peak
        return peak


def computed_key(recipe: object) -> Hashable:
    """The key of a computed constant, from a recipe whose `repr` has its sources' keys and the work."""
    return "computed", xxhash.xxh3_128_digest(repr(recipe).encode())


@contextmanager
def borrowing(keys: Set[Hashable]) -> Iterator[None]:
    """Meanwhile a snapshot with one of these keys copies nothing, as a device most likely has its bytes.

    If they are read all the same, and the array has changed by then, that raises `BorrowedArrayChanged`.
    """
    token = _borrowable.set(keys)
    try:
        yield
    finally:
        _borrowable.reset(token)


def _unchanged_copy(data: Bytes, key: Hashable) -> Bytes:
    copy = data.copy()
    if _fingerprint(copy) != key:
        raise BorrowedArrayChanged("an array was changed while a program that uses it was being planned")
    return copy


def _flat(array: NDArray[Any]) -> Bytes:
    return array.ravel().view(np.uint8)


def _fingerprint(data: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]
