"""Reads what a driver tells of a compiled pipeline, through VK_KHR_pipeline_executable_properties."""

from __future__ import annotations

from typing import Any

import vulkan as vk

from convolt.backends.base import RegisterUse
from convolt.backends.vulkan.calls import Handle, text

# Each driver has its own words, and its own units: docs/other-gpus.md lists them.
_REGISTERS = ("VGPRs", "Max live registers", "GPRs", "Registers used", "Number of GPRs", "Register Count")
_SPILLS = ("Spilled VGPRs", "Spills", "STP Count", "Spills to memory")
_OCCUPANCY = ("Subgroups per SIMD", "Threads", "Max Waves Per Core", "Max warps/SM")
_MOST_STATISTICS = 128


def register_use(device: Handle, pipeline: Handle) -> RegisterUse | None:
    """The pipeline must have been compiled with its statistics captured."""
    name = "vkGetPipelineExecutableStatisticsKHR"
    query: Any = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    executable = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
    count = vk.ffi.new("uint32_t*", _MOST_STATISTICS)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
    statistics = vk.ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * _MOST_STATISTICS)
    if query(device, vk.ffi.addressof(executable), count, statistics) < 0:
        return None
    figures = {text(each.name): int(each.value.u64) for each in statistics[0 : count[0]]}
    registers, spills, occupancy = (
        next((figures[word] for word in words if word in figures), None)
        for words in (_REGISTERS, _SPILLS, _OCCUPANCY)
    )
    return None if registers is None else RegisterUse(registers, spills, occupancy)
