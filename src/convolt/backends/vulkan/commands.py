"""Command buffers. The hot calls go straight to the C library, as the package's wrappers cost 10 us each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import vulkan as vk

from convolt.backends.base import Place, Recording
from convolt.backends.gpu.host import Dispatch
from convolt.backends.vulkan.calls import Handle, destroy_with, serials
from convolt.backends.vulkan.memory import VulkanBuffer
from convolt.backends.vulkan.pipelines import ARGUMENTS_TYPE, PipelineFactory, VulkanPipeline

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_NULL = vk.ffi.NULL

# Every device takes argument blocks at this alignment, and no kernel has a larger block than the range.
ARGUMENT_ALIGNMENT = 256
ARGUMENT_RANGE = 1024


class Barrier:
    def __init__(
        self, source_stages: int, target_stages: int, source_access: int, target_access: int
    ) -> None:
        self._stages = source_stages, target_stages
        self._memory = vk.VkMemoryBarrier(srcAccessMask=source_access, dstAccessMask=target_access)

    def record(self, commands: Handle) -> None:
        memory = vk.ffi.addressof(self._memory)
        vk.lib.vkCmdPipelineBarrier(commands, *self._stages, 0, 1, memory, 0, _NULL, 0, _NULL)


_ANY_WRITE = vk.VK_ACCESS_MEMORY_WRITE_BIT
_SHADER_WRITE = vk.VK_ACCESS_SHADER_WRITE_BIT
BETWEEN_DISPATCHES = Barrier(_COMPUTE, _COMPUTE, _SHADER_WRITE, _SHADER_WRITE | vk.VK_ACCESS_SHADER_READ_BIT)
AFTER_EVERYTHING = Barrier(
    _COMPUTE | _TRANSFER, _COMPUTE | _TRANSFER, _ANY_WRITE, _ANY_WRITE | vk.VK_ACCESS_MEMORY_READ_BIT
)
BEFORE_HOST_READS = Barrier(
    _COMPUTE | _TRANSFER, vk.VK_PIPELINE_STAGE_HOST_BIT, _ANY_WRITE, vk.VK_ACCESS_HOST_READ_BIT
)

_BEGIN = vk.VkCommandBufferBeginInfo()


class CommandBuffer:
    """One command buffer in a pool of its own, so that any thread may record it or let it go."""

    def __init__(self, device: Handle, queue_family: int) -> None:
        self._device = device
        self._pool = vk.vkCreateCommandPool(
            device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=queue_family), None
        )
        destroy_with(self, vk.vkDestroyCommandPool, device, self._pool)
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self.handle = vk.vkAllocateCommandBuffers(device, info)[0]

    def begin(self) -> None:
        """Starts afresh, ordered after all that was submitted before."""
        vk.lib.vkResetCommandPool(self._device, self._pool, 0)
        vk.lib.vkBeginCommandBuffer(self.handle, vk.ffi.addressof(_BEGIN))
        AFTER_EVERYTHING.record(self.handle)

    def copy(self, source: Place, target: Place, nbytes: int) -> None:
        region = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, nbytes))
        buffers = (cast(VulkanBuffer, place.buffer).handle for place in (source, target))
        vk.lib.vkCmdCopyBuffer(self.handle, *buffers, 1, region)

    def end(self) -> None:
        vk.vkEndCommandBuffer(self.handle)


class VulkanRecording(CommandBuffer, Recording):
    """`arguments` holds each dispatch's block at `offsets[its bytes]`."""

    def __init__(
        self, device: Handle, queue_family: int, factory: PipelineFactory, arguments: VulkanBuffer
    ) -> None:
        super().__init__(device, queue_family)
        self.serial = next(serials)
        self._layout = factory.layout
        self.keeps: list[object] = [arguments]
        size = vk.VkDescriptorPoolSize(type=ARGUMENTS_TYPE, descriptorCount=1)
        pool = vk.vkCreateDescriptorPool(
            device, vk.VkDescriptorPoolCreateInfo(maxSets=1, pPoolSizes=[size]), None
        )
        destroy_with(self, vk.vkDestroyDescriptorPool, device, pool)
        allocation = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[factory.set_layout])
        self._sets = vk.vkAllocateDescriptorSets(device, allocation)
        window = vk.VkDescriptorBufferInfo(buffer=arguments.handle, offset=0, range=ARGUMENT_RANGE)
        write = vk.VkWriteDescriptorSet(
            dstSet=self._sets[0], descriptorCount=1, descriptorType=ARGUMENTS_TYPE, pBufferInfo=[window]
        )
        vk.vkUpdateDescriptorSets(device, 1, [write], 0, None)

    def dispatch(
        self, dispatches: Sequence[Dispatch], offsets: dict[bytes, int], timestamps: Handle = None
    ) -> None:
        """Records the dispatches. With a query pool, each one waits and gets a timestamp."""
        commands, bound = self.handle, None
        if timestamps:
            vk.lib.vkCmdResetQueryPool(commands, timestamps, 0, len(dispatches) + 1)
            vk.lib.vkCmdWriteTimestamp(commands, _COMPUTE, timestamps, 0)
        for index, dispatch in enumerate(dispatches):
            if index and (dispatch.waits or timestamps):
                BETWEEN_DISPATCHES.record(commands)
            if dispatch.pipeline is not bound:
                bound = cast(VulkanPipeline, dispatch.pipeline)
                self.keeps.append(bound)
                vk.lib.vkCmdBindPipeline(commands, _BIND_POINT, bound.handle)
            offset = [offsets[dispatch.arguments]]
            vk.lib.vkCmdBindDescriptorSets(commands, _BIND_POINT, self._layout, 0, 1, self._sets, 1, offset)
            vk.lib.vkCmdDispatch(commands, *dispatch.groups, 1)
            if timestamps:
                vk.lib.vkCmdWriteTimestamp(commands, _COMPUTE, timestamps, index + 1)
