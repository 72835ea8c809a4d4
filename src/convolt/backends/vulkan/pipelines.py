"""Specialises kernels into pipelines. They all share one layout: a block of arguments at binding 0."""

from __future__ import annotations

from collections.abc import Mapping

import vulkan as vk
import xxhash

from convolt.backends.gpu.disk_cache import DiskCache
from convolt.backends.gpu.host import Pipeline
from convolt.backends.gpu.library import Kernel
from convolt.backends.vulkan.calls import Handle, checked, destroy_with
from convolt.backends.vulkan.physical import PhysicalDevice
from convolt.backends.vulkan.pruning import pruned
from convolt.backends.vulkan.statistics import register_use

ARGUMENTS_TYPE = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC
_REQUIRE_FULL_SUBGROUPS, _CAPTURE_STATISTICS = 0x2, 0x40  # flags that the package lacks


class VulkanPipeline(Pipeline):
    def __init__(self, device: Handle, handle: Handle) -> None:
        self.handle = handle
        destroy_with(self, vk.vkDestroyPipeline, device, handle)


class PipelineFactory:
    def __init__(self, device: Handle, physical: PhysicalDevice) -> None:
        self._device = device
        self._physical = physical
        self._disk = DiskCache()
        binding = vk.VkDescriptorSetLayoutBinding(
            binding=0,
            descriptorType=ARGUMENTS_TYPE,
            descriptorCount=1,
            stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT,
        )
        bindings = vk.VkDescriptorSetLayoutCreateInfo(pBindings=[binding])
        self.set_layout = vk.vkCreateDescriptorSetLayout(device, bindings, None)
        self.layout = vk.vkCreatePipelineLayout(
            device, vk.VkPipelineLayoutCreateInfo(pSetLayouts=[self.set_layout]), None
        )

    def create(self, kernel: Kernel, constants: Mapping[int, int], with_statistics: bool) -> VulkanPipeline:
        key = repr(sorted(constants.items())).encode() + xxhash.xxh3_128_digest(kernel.code("spv"))
        if (code := self._disk.load(key)) is None:
            self._disk.store(key, code := pruned(kernel.code("spv"), constants))
        key += self._physical.cache_id + bytes([with_statistics])
        cached = self._disk.load(key)
        initial = vk.ffi.from_buffer(cached) if cached else None
        with checked(f"compile {kernel.name}"):
            info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(cached or b""), pInitialData=initial)
            cache = vk.vkCreatePipelineCache(self._device, info, None)
            try:
                pipeline = self._compile(kernel, code, constants, cache, with_statistics)
                if with_statistics:
                    pipeline.register_use = register_use(self._device, pipeline.handle)
                if not cached:
                    self._disk.store(key, self._contents(cache))
                return pipeline
            finally:
                vk.vkDestroyPipelineCache(self._device, cache, None)

    def _compile(
        self, kernel: Kernel, code: bytes, constants: Mapping[int, int], cache: Handle, with_statistics: bool
    ) -> VulkanPipeline:
        values = vk.ffi.new("int32_t[]", list(constants.values()))
        entries = [
            vk.VkSpecializationMapEntry(constantID=id_, offset=4 * at, size=4)
            for at, id_ in enumerate(constants)
        ]
        specialisation = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * len(entries), pData=values)
        lanes = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=self._physical.capabilities.lanes
        )
        asks_for_lanes = kernel.matrix_size and self._physical.takes_subgroup_size
        module = vk.vkCreateShaderModule(
            self._device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None
        )
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=lanes if asks_for_lanes else None,
                flags=_REQUIRE_FULL_SUBGROUPS if asks_for_lanes else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
                pSpecializationInfo=specialisation if entries else None,
            )
            info = vk.VkComputePipelineCreateInfo(
                flags=_CAPTURE_STATISTICS * with_statistics, stage=stage, layout=self.layout
            )
            return VulkanPipeline(
                self._device, vk.vkCreateComputePipelines(self._device, cache, 1, [info], None)[0]
            )
        finally:
            vk.vkDestroyShaderModule(self._device, module, None)

    def _contents(self, cache: Handle) -> bytes:
        size = vk.ffi.new("size_t*")
        vk.lib.vkGetPipelineCacheData(self._device, cache, size, vk.ffi.NULL)
        data = vk.ffi.new("char[]", size[0])
        vk.lib.vkGetPipelineCacheData(self._device, cache, size, data)
        return bytes(vk.ffi.buffer(data, size[0]))
