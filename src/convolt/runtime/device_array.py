"""Results that stay on their device."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convolt.backends.base import Buffer, Device, Download, Place
from convolt.errors import UsageError
from convolt.formats.dtypes import DType
from convolt.formats.quantized import Quantized
from convolt.graph.node import Shape
from convolt.graph.view import View


def empty_data(shape: Shape, dtype: DType) -> NDArray[Any]:
    """Dense host memory for a tensor; rows of uint8 for the types that NumPy lacks."""
    if dtype.numpy is not None:
        return np.empty(shape, dtype.numpy)
    return np.empty((*shape[:-1], dtype.nbytes(shape[-1] if shape else 1)), np.uint8)


def host_result(data: NDArray[Any], shape: Shape, dtype: DType) -> NDArray[Any] | Quantized:
    return data if dtype.numpy is not None else Quantized(data, dtype.name, shape)


class DeviceArray:
    """A result made with `keep=True`. Programs take it as an argument, and `np.asarray` downloads it."""

    def __init__(self, device: Device, shape: Shape, dtype: DType, buffer: Buffer) -> None:
        self._device = device
        self._dtype = dtype
        self._place = Place(buffer)
        self.shape = shape

    @property
    def dtype(self) -> str:
        return self._dtype.name

    @property
    def device(self) -> str:
        return self._device.info.name

    def _download(self) -> NDArray[Any]:
        data = empty_data(self.shape, self._dtype)
        self._device.execute([Download(self._place, data)])
        return data

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise UsageError("a DeviceArray cannot be read without a copy")
        result = host_result(self._download(), self.shape, self._dtype)
        return np.asarray(result.dequantize() if isinstance(result, Quantized) else result, dtype)

    def __copy__(self) -> DeviceArray:
        return self  # nothing ever changes it

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError("a DeviceArray cannot be pickled; download it with np.asarray first")

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self.device})"


def resident_bytes(values: Iterable[object]) -> int:
    """Sums the bytes of the arguments that are `DeviceArray`s."""
    arrays = (each for each in values if isinstance(each, DeviceArray))
    return sum(each._dtype.nbytes(math.prod(each.shape)) for each in arrays)


class ArrayPool:
    """Makes results. A dropped array's memory serves the next of its size, as drivers allocate slowly.

    Spare memory stays within `allowance`, and during a call within what its arguments and results leave.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.allowance = 0
        self._spare: deque[tuple[int, Buffer]] = deque()  # any thread may append, so none iterates

    def spare(self) -> list[Buffer]:
        return [buffer for _, buffer in self._spare.copy()]

    def clear(self) -> None:
        self._spare.clear()

    def take(self, views: Sequence[View], argument_bytes: int) -> list[DeviceArray]:
        sizes = [view.dtype.nbytes(view.size) for view in views]
        spare, self._spare = list(self._spare.copy()), deque()
        found: list[Buffer | None] = []
        for size in sizes:
            index = next((at for at, (nbytes, _) in enumerate(spare) if nbytes == size), None)
            found.append(None if index is None else spare.pop(index)[1])
        room = self.allowance - argument_bytes - sum(sizes)
        while spare and sum(nbytes for nbytes, _ in spare) > room:
            del spare[0]
        self._spare.extend(spare)

        arrays = []
        for view, size, reused in zip(views, sizes, found, strict=True):
            buffer = reused or self._device.allocate(max(size, 1))
            arrays.append(DeviceArray(self._device, view.shape, view.dtype, buffer))
            # Tied to the place, which commands in flight hold too.
            weakref.finalize(arrays[-1]._place, _give_back, weakref.ref(self), size, buffer).atexit = False
        return arrays


def _give_back(owner: weakref.ref[ArrayPool], size: int, buffer: Buffer) -> None:
    if (pool := owner()) and size + sum(nbytes for nbytes, _ in pool._spare.copy()) <= pool.allowance:
        pool._spare.append((size, buffer))
