"""Finds the Vulkan devices and reads what they can do."""

from __future__ import annotations

import ctypes

import vulkan as vk

from convolt.backends.base import DeviceInfo, DeviceKind
from convolt.backends.gpu.host import MATRIX_LANES, Capabilities, matrices_are_allowed
from convolt.backends.vulkan.calls import Handle, chain, checked, text
from convolt.backends.vulkan.heaps import Heaps, MemoryType
from convolt.backends.vulkan.instance import instance
from convolt.backends.vulkan.traits import NVIDIA, Traits
from convolt.errors import DeviceError

_BASELINE = vk.VK_MAKE_VERSION(1, 2, 0)
_MATRICES = "VK_KHR_cooperative_matrix"
_MORE_MATRICES = "VK_NV_cooperative_matrix2"
_SUBGROUP_SIZES = "VK_EXT_subgroup_size_control"
_BUDGET = "VK_EXT_memory_budget"
_BUFFER_LIMIT = "VK_KHR_maintenance4"
_SAFE_BUFFER_BYTES = 2**32 - 2**16  # where the driver states no limit
_STATISTICS = "VK_KHR_pipeline_executable_properties"
_DOT_PRODUCTS = "VK_KHR_shader_integer_dot_product"
_FLOAT8 = "VK_EXT_shader_float8"
_STACKED_SHAPE = (8, 16, 16)  # Xe2's. The first Arc's 8x8x16 is left out, as ggml found it slower than none.
_PORTABLE_SUBSET = "VK_KHR_portability_subset"  # must be enabled where it is offered
_ENABLED = {_MATRICES, _MORE_MATRICES, _SUBGROUP_SIZES, _BUDGET, _STATISTICS, _PORTABLE_SUBSET}
_ASSUMED_CORES = {"discrete": 32, "software": 4}  # and 8 for the other kinds
_KINDS: dict[int, DeviceKind] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}


class _MoreMatrixFeatures(ctypes.Structure):
    """VkPhysicalDeviceCooperativeMatrix2FeaturesNV, which the package lacks."""

    TYPE = 1000593000
    _fields_ = (
        *(("sType", ctypes.c_int), ("pNext", ctypes.c_void_p), ("earlier", ctypes.c_uint32 * 2)),
        ("cooperativeMatrixReductions", ctypes.c_uint32),
        *(("cooperativeMatrixConversions", ctypes.c_uint32), ("later", ctypes.c_uint32 * 3)),
    )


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

        self._properties = vk.VkPhysicalDeviceProperties2()
        core11, core12 = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
        sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        buffers = vk.VkPhysicalDeviceMaintenance4Properties(maxBufferSize=_SAFE_BUFFER_BYTES)
        dots = vk.VkPhysicalDeviceShaderIntegerDotProductProperties()
        optional = {_SUBGROUP_SIZES: sizes, _BUFFER_LIMIT: buffers, _DOT_PRODUCTS: dots}
        self._query_properties(core11, core12, *(optional[name] for name in self._offered & optional.keys()))
        general = self._properties.properties
        self.limits = general.limits
        self.cache_id = (
            bytes(general.pipelineCacheUUID) + f"{general.deviceID} {general.driverVersion}".encode()
        )
        mixed_dots = bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
        traits = Traits(general.vendorID, core12.driverID, mixed_dots, _FLOAT8 in self._offered)
        if not (matrices_are_allowed() and traits.has_real_matrices):
            self._offered -= {_MATRICES, _MORE_MATRICES}  # before any query, which has crashed some drivers

        features = self._read_features()
        if not core11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_VOTE_BIT:
            features.remove("votes")
        self.has_addresses = "addresses" in features
        # AMD and Intel vary the subgroup size unless a pipeline asks for one. NVK has but one.
        self.takes_subgroup_size = "subgroup_sizes" in features and bool(
            sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )
        has_known_lanes = self.takes_subgroup_size or sizes.minSubgroupSize == sizes.maxSubgroupSize != 0
        shapes = self._matrix_shapes() if has_known_lanes and "matrices" in features else set()
        square = frozenset(rows for rows, columns, depth in shapes if rows == columns == depth)
        is_stacked = not square and _STACKED_SHAPE in shapes
        widest = sizes.minSubgroupSize if is_stacked else min(MATRIX_LANES, sizes.maxSubgroupSize)

        kind = _KINDS.get(general.deviceType, "virtual")
        self.heaps = self._read_heaps(is_shared=kind == "integrated")
        largest = self.heaps.largest_bytes
        # The stated limit is one past which an allocation may fail. NVIDIA's do not, though it states 4 GiB.
        allocation_bytes = largest if traits.vendor == NVIDIA else core11.maxMemoryAllocationSize
        self.capabilities = Capabilities(
            language="spv",
            features=frozenset(features),
            matrix_sizes=frozenset({16}) if is_stacked else square,
            lanes=max(widest, sizes.minSubgroupSize) if has_known_lanes else core11.subgroupSize,
            shared_bytes=self.limits.maxComputeSharedMemorySize,
            max_threads=min(
                self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0]
            ),
            max_buffer_bytes=min(allocation_bytes, buffers.maxBufferSize, largest),
            cores=self._cores() or _ASSUMED_CORES.get(kind, 8),
            packing_rounds=traits.vendor == NVIDIA,
            has_stacked_matrices=is_stacked,
            registers=None if kind == "software" else traits.registers,
            operand_copies=traits.operand_copies,
            reports_spills="statistics" in features and traits.may_report_spills and kind != "software",
        )
        driver = f"{text(core12.driverName)} {text(core12.driverInfo)}".strip()
        self.info = DeviceInfo(
            name, text(general.deviceName), kind, driver, self.heaps.nbytes, self.capabilities.matrix_size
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
        return sum(max(int(budget.heapBudget[heap] - budget.heapUsage[heap]), 0) for heap in self.heaps.used)

    def _read_heaps(self, is_shared: bool) -> Heaps:
        memory = vk.vkGetPhysicalDeviceMemoryProperties(self.handle)
        types = [
            MemoryType(number, memory.memoryTypes[number].propertyFlags, memory.memoryTypes[number].heapIndex)
            for number in range(memory.memoryTypeCount)
        ]
        return Heaps(
            types, [memory.memoryHeaps[heap].size for heap in range(memory.memoryHeapCount)], is_shared
        )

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
            ppEnabledExtensionNames=sorted(self._offered & _ENABLED),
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
            "votes": [],  # a property, which needs no switch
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
        if _STATISTICS in self._offered:
            structs.append(vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR())
            switches["statistics"] = [(structs[-1], "pipelineExecutableInfo")]
        if _MORE_MATRICES in self._offered:
            structs.append(_MoreMatrixFeatures(_MoreMatrixFeatures.TYPE))
            switches["matrix_reductions"] = [(structs[-1], "cooperativeMatrixReductions")]
            switches["matrix_conversions"] = [(structs[-1], "cooperativeMatrixConversions")]
        return structs, switches

    def _read_features(self) -> set[str]:
        structs, switches = self._feature_structs()
        vk.lib.vkGetPhysicalDeviceFeatures2(self.handle, vk.ffi.addressof(chain(*structs)))
        return {name for name, fields in switches.items() if all(getattr(*field) for field in fields)}

    def _query_properties(self, *structs: Handle) -> None:
        vk.lib.vkGetPhysicalDeviceProperties2(
            self.handle, vk.ffi.addressof(chain(self._properties, *structs))
        )

    def _matrix_shapes(self) -> set[tuple[int, int, int]]:
        """Returns the rows, columns and depth of each product of f16 matrices with f32 sums."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
        count = vk.ffi.new("uint32_t*")
        query(self.handle, count, vk.ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        shapes = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
        query(self.handle, count, shapes)
        return {
            (shape.MSize, shape.NSize, shape.KSize)
            for shape in shapes
            if shape.AType == shape.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
        }

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._offered:
            self._query_properties(nvidia := vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV())
            return int(nvidia.shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self._offered:
            self._query_properties(amd := vk.VkPhysicalDeviceShaderCoreProperties2AMD())
            return int(amd.activeComputeUnitCount) // 2  # two compute units are about one NVIDIA core
        return 0
