"""Buffers, each with an allocation of its own. The runtime asks for few and large ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from convolt.backends.base import Place
from convolt.backends.gpu.host import GpuBuffer, MappedBuffer
from convolt.backends.vulkan.calls import Handle, checked, destroy_with, serials
from convolt.backends.vulkan.heaps import CACHED, MAPPABLE, Heaps, MemoryType

# The package lacks the flags that extensions added to the core.
_USAGE_DEVICE_ADDRESS = 0x20000
_ALLOCATE_DEVICE_ADDRESS = 0x2

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | _USAGE_DEVICE_ADDRESS
)


class VulkanBuffer(GpuBuffer):
    """Takes the first of the memory `types` that has room. Where the CPU can reach that, `maps` maps it."""

    mapped: NDArray[np.uint8] | None = None
    is_cached = False  # by the CPU, which otherwise writes to it quickly but reads very slowly

    def __init__(self, device: Handle, types: Sequence[MemoryType], nbytes: int, maps: bool) -> None:
        self.nbytes, self.serial = nbytes, next(serials)
        with checked(f"allocate {nbytes} bytes"):
            self.handle = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE), None)
            destroy_with(self, vk.vkDestroyBuffer, device, self.handle)
            memory_type, memory = _allocated(
                device, types, vk.vkGetBufferMemoryRequirements(device, self.handle)
            )
            destroy_with(self, vk.vkFreeMemory, device, memory)
            vk.vkBindBufferMemory(device, self.handle, memory, 0)
            if maps and memory_type.has(MAPPABLE):
                self.mapped = np.frombuffer(vk.vkMapMemory(device, memory, 0, nbytes, 0), np.uint8)
                self.is_cached = memory_type.has(CACHED)
        query = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
        self.address = vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(query))


class StagingBuffer(VulkanBuffer, MappedBuffer):
    """Host memory that the device copies to and from."""

    def __init__(self, device: Handle, heaps: Heaps, nbytes: int) -> None:
        super().__init__(device, heaps.for_staging, nbytes, maps=True)
        assert self.mapped is not None
        self.bytes = self.mapped


def _allocated(device: Handle, types: Sequence[MemoryType], needs: Handle) -> tuple[MemoryType, Handle]:
    addressable = vk.VkMemoryAllocateFlagsInfo(flags=_ALLOCATE_DEVICE_ADDRESS)
    full_heaps = set()
    for each in types:
        if needs.memoryTypeBits >> each.number & 1 and each.heap not in full_heaps:
            info = vk.VkMemoryAllocateInfo(
                pNext=addressable, allocationSize=needs.size, memoryTypeIndex=each.number
            )
            try:
                return each, vk.vkAllocateMemory(device, info, None)
            except vk.VkErrorOutOfDeviceMemory:
                full_heaps.add(each.heap)
    raise vk.VkErrorOutOfDeviceMemory


def in_reach(place: Place, nbytes: int, is_read: bool) -> NDArray[np.uint8] | None:
    """The bytes at a place, if the CPU can write them, or read them, as quickly as a staging buffer's."""
    buffer = cast(VulkanBuffer, place.buffer)
    if buffer.mapped is None or (is_read and not buffer.is_cached):
        return None
    return buffer.mapped[place.offset : place.offset + nbytes]
