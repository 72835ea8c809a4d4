"""Allocates buffers. Apple's GPUs share memory with the CPU, so there is no staging."""

from __future__ import annotations

import weakref
from typing import cast

import Metal
import numpy as np
import objc
from numpy.typing import NDArray

from convolt.backends.base import Place
from convolt.backends.gpu.host import GpuBuffer
from convolt.backends.metal.calls import Handle
from convolt.errors import OutOfMemoryError

_WIRED_BYTES = 2**20  # smaller buffers come and go with each call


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
            if nbytes >= _WIRED_BYTES and device.respondsToSelector_(b"newResidencySetWithDescriptor:error:"):
                self._keep_wired(device)

    def _keep_wired(self, device: Handle) -> None:
        """macOS unwires an idle GPU's memory after a second, and the next call then waits for it."""
        residency, _ = device.newResidencySetWithDescriptor_error_(
            Metal.MTLResidencySetDescriptor.new(), None
        )
        if residency is not None:  # it is only a hint, so a failure is no error
            residency.addAllocation_(self.handle)
            residency.commit()
            residency.requestResidency()
            weakref.finalize(self, _unwire, residency).atexit = False


def _unwire(residency: Handle) -> None:
    with objc.autorelease_pool():
        residency.endResidency()
        residency.removeAllAllocations()
        residency.commit()


def bytes_at(place: Place, nbytes: int) -> NDArray[np.uint8]:
    return cast(MetalBuffer, place.buffer).bytes[place.offset : place.offset + nbytes]
