"""Buffers, each with an allocation of its own. The runtime asks for few and large ones."""

from __future__ import annotations

import numpy as np
import vulkan as vk

from convolt.backends.gpu.host import GpuBuffer, MappedBuffer
from convolt.backends.vulkan.calls import Handle, checked, destroy_with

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
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class VulkanBuffer(GpuBuffer):
    # Memory properties, best first.
    _wanted: tuple[int, ...] = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)

    def __init__(self, device: Handle, memory_properties: Handle, nbytes: int) -> None:
        self.nbytes = nbytes
        with checked(f"allocate {nbytes} bytes"):
            self.handle = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE), None)
            destroy_with(self, vk.vkDestroyBuffer, device, self.handle)
            needs = vk.vkGetBufferMemoryRequirements(device, self.handle)
            memory_type = next(
                index
                for wanted in self._wanted
                for index in range(memory_properties.memoryTypeCount)
                if needs.memoryTypeBits >> index & 1
                and memory_properties.memoryTypes[index].propertyFlags & wanted == wanted
            )
            addressable = vk.VkMemoryAllocateFlagsInfo(flags=_ALLOCATE_DEVICE_ADDRESS)
            info = vk.VkMemoryAllocateInfo(
                pNext=addressable, allocationSize=needs.size, memoryTypeIndex=memory_type
            )
            self._memory = vk.vkAllocateMemory(device, info, None)
            destroy_with(self, vk.vkFreeMemory, device, self._memory)
            vk.vkBindBufferMemory(device, self.handle, self._memory, 0)
        query = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
        self.address = vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(query))


class StagingBuffer(VulkanBuffer, MappedBuffer):
    """Host memory that the device copies to and from."""

    _wanted = (_MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _MAPPABLE)  # uncached reads are very slow

    def __init__(self, device: Handle, memory_properties: Handle, nbytes: int) -> None:
        super().__init__(device, memory_properties, nbytes)
        with checked("map memory"):
            self.bytes = np.frombuffer(vk.vkMapMemory(device, self._memory, 0, nbytes, 0), np.uint8)
