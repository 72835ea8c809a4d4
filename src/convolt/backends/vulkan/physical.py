"""Finds the Vulkan devices and reads what they can do."""

from __future__ import annotations

import vulkan as vk

from convolt.backends.base import DeviceInfo, DeviceKind
from convolt.backends.gpu.host import MATRIX_LANES, Capabilities
from convolt.backends.vulkan.calls import Handle, chain, checked, text
from convolt.backends.vulkan.instance import instance
from convolt.errors import DeviceError

_BASELINE = vk.VK_MAKE_VERSION(1, 2, 0)
_MATRICES = "VK_KHR_cooperative_matrix"
_SUBGROUP_SIZES = "VK_EXT_subgroup_size_control"
_BUDGET = "VK_EXT_memory_budget"
_BUFFER_LIMIT = "VK_KHR_maintenance4"
_SAFE_BUFFER_BYTES = 2**32 - 2**16  # where the driver states no limit
_NVIDIA = 0x10DE
_PORTABLE_SUBSET = "VK_KHR_portability_subset"  # must be enabled where it is offered
_ASSUMED_CORES = {"discrete": 32, "software": 4}  # and 8 for the other kinds
_KINDS: dict[int, DeviceKind] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}


def physical_devices() -> list[PhysicalDevice]:
    with checked("list its devices"):
        found: list[PhysicalDevice] = []
        for handle in vk.vkEnumeratePhysicalDevices(instance()):
            if vk.vkGetPhysicalDeviceProperties(handle).apiVersion >= _BASELINE:
                device = PhysicalDevice(handle, f"vulkan:{len(found)}")
                found += [device] if device.has_addresses else []
    if not found:
        raise DeviceError("no device has Vulkan 1.2 with buffer addresses")
    return found


class PhysicalDevice:
    def __init__(self, handle: Handle, name: str) -> None:
        self.handle = handle
        self._offered = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
        self.memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)

        self._properties = vk.VkPhysicalDeviceProperties2()
        core11, core12 = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
        sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        buffers = vk.VkPhysicalDeviceMaintenance4Properties(maxBufferSize=_SAFE_BUFFER_BYTES)
        optional = {_SUBGROUP_SIZES: sizes, _BUFFER_LIMIT: buffers}
        self._query_properties(core11, core12, *(optional[name] for name in self._offered & optional.keys()))
        general = self._properties.properties
        self.limits = general.limits
        self.cache_id = (
            bytes(general.pipelineCacheUUID) + f"{general.deviceID} {general.driverVersion}".encode()
        )

        features = self._read_features()
        # AMD and Intel vary the subgroup size unless a pipeline asks for one.
        can_ask = (
            "subgroup_sizes" in features and sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )
        fitting = max(min(MATRIX_LANES, sizes.maxSubgroupSize), sizes.minSubgroupSize)
        kind = _KINDS.get(general.deviceType, "virtual")
        self._heap = self._local_heap()
        local_bytes = self.memory.memoryHeaps[self._heap].size
        # The stated limit is one past which an allocation may fail. NVIDIA's do not, though it states 4 GiB.
        allocation_bytes = local_bytes if general.vendorID == _NVIDIA else core11.maxMemoryAllocationSize
        self.has_addresses = "addresses" in features
        self.capabilities = Capabilities(
            language="spv",
            features=frozenset(features),
            matrix_sizes=self._matrix_sizes() if can_ask and "matrices" in features else frozenset(),
            lanes=fitting if can_ask else core11.subgroupSize,
            shared_bytes=self.limits.maxComputeSharedMemorySize,
            max_threads=min(
                self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0]
            ),
            max_buffer_bytes=min(allocation_bytes, buffers.maxBufferSize, local_bytes),
            cores=self._cores() or _ASSUMED_CORES.get(kind, 8),
            packing_rounds=general.vendorID == _NVIDIA,
        )
        driver = f"{text(core12.driverName)} {text(core12.driverInfo)}".strip()
        self.info = DeviceInfo(
            name, text(general.deviceName), kind, driver, local_bytes, self.capabilities.matrix_size
        )

    def free_bytes(self) -> int | None:
        if _BUDGET not in self._offered:
            return None
        budget, memory = (
            vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT(),
            vk.VkPhysicalDeviceMemoryProperties2(),
        )
        with checked("read its memory budget"):
            vk.lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, vk.ffi.addressof(chain(memory, budget)))
        return max(int(budget.heapBudget[self._heap] - budget.heapUsage[self._heap]), 0)

    def _local_heap(self) -> int:
        heaps = self.memory.memoryHeaps
        local = [
            index
            for index in range(self.memory.memoryHeapCount)
            if heaps[index].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
        ]
        return max(local, key=lambda index: heaps[index].size)

    def create_device(self) -> tuple[Handle, int]:
        """Returns a logical device with every feature that a kernel may use, and its queue family."""
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(self.handle)
        # An H100's core has 48 KiB of shared memory on a queue that can draw, and 100 KiB on one that cannot.
        family = min(
            (index for index, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
            key=lambda index: families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        )
        self.timestamp_bits = families[family].timestampValidBits
        structs, switches = self._feature_structs()
        for feature in self.capabilities.features:
            for struct, field in switches[feature]:
                setattr(struct, field, True)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain(*structs),
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(
                self._offered & {_MATRICES, _SUBGROUP_SIZES, _BUDGET, _PORTABLE_SUBSET}
            ),
        )
        return vk.vkCreateDevice(self.handle, info, None), family

    def _feature_structs(self) -> tuple[list[Handle], dict[str, list[tuple[Handle, str]]]]:
        """Returns a chain of feature structs, all off, and the fields that make up each of our features."""
        core, core11 = vk.VkPhysicalDeviceFeatures2(), vk.VkPhysicalDeviceVulkan11Features()
        core12 = vk.VkPhysicalDeviceVulkan12Features()
        structs = [core, core11, core12]
        switches = {
            "addresses": [(core12, "bufferDeviceAddress")],
            "int16": [(core.features, "shaderInt16")],
            "float16": [(core12, "shaderFloat16")],
            "storage16": [(core11, "storageBuffer16BitAccess")],
            "memory_model": [(core12, "vulkanMemoryModel"), (core12, "vulkanMemoryModelDeviceScope")],
        }
        if _SUBGROUP_SIZES in self._offered:
            structs.append(vk.VkPhysicalDeviceSubgroupSizeControlFeatures())
            switches["subgroup_sizes"] = [
                (structs[-1], "subgroupSizeControl"),
                (structs[-1], "computeFullSubgroups"),
            ]
        if _MATRICES in self._offered:
            structs.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR())
            switches["matrices"] = [(structs[-1], "cooperativeMatrix")]
        return structs, switches

    def _read_features(self) -> set[str]:
        structs, switches = self._feature_structs()
        vk.lib.vkGetPhysicalDeviceFeatures2(self.handle, vk.ffi.addressof(chain(*structs)))
        return {name for name, fields in switches.items() if all(getattr(*field) for field in fields)}

    def _query_properties(self, *structs: Handle) -> None:
        vk.lib.vkGetPhysicalDeviceProperties2(
            self.handle, vk.ffi.addressof(chain(self._properties, *structs))
        )

    def _matrix_sizes(self) -> frozenset[int]:
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
        count = vk.ffi.new("uint32_t*")
        query(self.handle, count, vk.ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        shapes = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
        query(self.handle, count, shapes)
        return frozenset(
            shape.MSize
            for shape in shapes
            if shape.MSize == shape.NSize == shape.KSize
            and shape.AType == shape.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
        )

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._offered:
            self._query_properties(nvidia := vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV())
            return int(nvidia.shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self._offered:
            self._query_properties(amd := vk.VkPhysicalDeviceShaderCoreProperties2AMD())
            return int(amd.activeComputeUnitCount) // 2  # two compute units are about one NVIDIA core
        return 0
