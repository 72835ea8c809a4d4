"""Allocates buffers. Apple's GPUs share memory with the CPU, so there is no staging."""

from __future__ import annotations

from typing import cast

import Metal
import numpy as np
import objc
from numpy.typing import NDArray

from convolt.backends.base import Place
from convolt.backends.gpu.host import GpuBuffer
from convolt.backends.metal.calls import Handle
from convolt.errors import OutOfMemoryError


class MetalBuffer(GpuBuffer):
    def __init__(self, device: Handle, nbytes: int) -> None:
        self.nbytes = nbytes
        length = max(nbytes, 1)  # Metal has no empty buffer
        with objc.autorelease_pool():
            self.handle = device.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared)
            if self.handle is None:
                raise OutOfMemoryError(f"Metal failed to allocate {nbytes} bytes")
            self.address = self.handle.gpuAddress()
            # This view does not keep the buffer alive, so it must not outlive `self`.
            self.bytes = np.frombuffer(self.handle.contents().as_buffer(length), np.uint8)


def bytes_at(place: Place, nbytes: int) -> NDArray[np.uint8]:
    return cast(MetalBuffer, place.buffer).bytes[place.offset : place.offset + nbytes]
