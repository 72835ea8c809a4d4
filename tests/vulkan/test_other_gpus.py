"""The host on GPUs that are not here: their heaps, their claims, and memory that they share with the CPU."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from support import nmse, uniform
from support.oracle import reference

import convolt
from convolt import ops
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.vulkan.heaps import CACHED, LOCAL, MAPPABLE, Heaps, MemoryType
from convolt.backends.vulkan.traits import AMD, Traits
from convolt.runtime.devices import open_device

MIB, GIB = 2**20, 2**30
# An integrated Radeon under Windows: its own heap is tiny, and the rest is main memory.
TYPES = [MemoryType(0, LOCAL, 0), MemoryType(1, MAPPABLE | CACHED, 1), MemoryType(2, MAPPABLE, 1)]
SIZES = [256 * MIB, 16 * GIB]


@pytest.fixture
def physical(gpu):
    return open_device(gpu).host._physical


def test_a_shared_gpu_uses_main_memory_and_a_card_only_its_own():
    shared, card = Heaps(TYPES, SIZES, is_shared=True), Heaps(TYPES, SIZES, is_shared=False)
    assert (shared.nbytes, [each.number for each in shared.for_tensors]) == (16 * GIB, [2, 1])
    assert (card.nbytes, [each.number for each in card.for_tensors]) == (256 * MIB, [0])
    assert shared.for_staging[0].number == card.for_staging[0].number == 1


def test_an_integrated_gpu_with_256_mib_of_its_own_runs_a_larger_tensor(physical, monkeypatch):
    """The driver's one memory type stands for main memory. An allocation of any other would fail."""
    import vulkan as vk

    from convolt.backends.vulkan import physical as module
    from convolt.backends.vulkan.host import VulkanHost

    if physical.info.kind != "software":
        pytest.skip("this describes lavapipe's memory otherwise")
    types = [(MAPPABLE | CACHED, 1), (LOCAL, 0)]
    memory = SimpleNamespace(
        memoryTypeCount=2,
        memoryTypes=[SimpleNamespace(propertyFlags=flags, heapIndex=heap) for flags, heap in types],
        memoryHeapCount=2,
        memoryHeaps=[SimpleNamespace(size=size) for size in SIZES],
    )
    monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties", lambda handle: memory)
    monkeypatch.setitem(module._KINDS, vk.VK_PHYSICAL_DEVICE_TYPE_CPU, "integrated")
    small = module.PhysicalDevice(physical.handle, "vulkan:0")
    small._offered.discard(module._BUDGET)  # which is of the real heaps
    assert small.info.memory == 16 * GIB
    x = np.arange(75 * MIB, dtype=np.float32)
    device = GpuDevice(VulkanHost(small))
    assert convolt.compile(lambda x: ops.relu(x)[-3:], device, fallback=False)(x).tolist() == x[-3:].tolist()


def test_a_full_heap_gives_way_to_the_next(physical, monkeypatch):
    import vulkan as vk

    from convolt.backends.vulkan import memory

    def allocate(device, info, _):
        if info.memoryTypeIndex in full:
            raise vk.VkErrorOutOfDeviceMemory
        return "memory"

    monkeypatch.setattr(vk, "vkAllocateMemory", allocate)
    heaps, needs = Heaps(TYPES, [3 * GIB, 2 * GIB], is_shared=True), SimpleNamespace(size=8, memoryTypeBits=7)
    assert heaps.nbytes == 5 * GIB
    for full, heap in ((), 0), ((0,), 1):  # noqa: B007
        assert memory._allocated(None, heaps.for_tensors, needs)[0].heap == heap


@pytest.mark.parametrize(
    ("flags", "copies"), [(MAPPABLE | CACHED, 0), (MAPPABLE, 1)], ids=["cached", "uncached"]
)
def test_shared_memory_needs_no_staging(physical, monkeypatch, flags, copies):
    from convolt.backends.vulkan.commands import CommandBuffer
    from convolt.backends.vulkan.host import VulkanHost

    shared = copy.copy(physical)
    shared.heaps = Heaps([physical.heaps.for_staging[0]._replace(flags=flags, heap=0)], [GIB], is_shared=True)
    x, weight = uniform(1, 8, 70, 70), uniform(8, 8, 3, 3)
    program = convolt.compile(lambda x: ops.conv2d(x, weight), GpuDevice(VulkanHost(shared)), fallback=False)
    copied, original = [], CommandBuffer.copy
    monkeypatch.setattr(CommandBuffer, "copy", lambda *call: copied.append(original(*call)))
    for call, given in enumerate([x, x[..., ::-1], 2 * x, -x]):  # the later calls are prepared ones
        assert nmse(program(given), reference(lambda o, x, w: o.conv2d(x, w), given, weight)) < 1e-10
        assert len(copied) == copies or (call and copies)  # only a result in uncached memory is staged


@pytest.mark.parametrize(
    ("driver", "has_mixed_dot_products", "is_real"),
    [(1, False, False), (2, False, False), (1, True, True), (3, False, True)],
    ids=["RDNA2 under Windows", "RDNA2 under AMDVLK", "RDNA3 under Windows", "RADV"],
)
def test_emulated_matrices_are_not_believed(driver, has_mixed_dot_products, is_real):
    assert Traits(AMD, driver, has_mixed_dot_products, False).has_real_matrices == is_real


@pytest.mark.parametrize("why", ["switched off", "emulated"])
def test_matrices_that_are_not_used_are_not_asked_about(physical, monkeypatch, why):
    from convolt.backends.vulkan.host import VulkanHost
    from convolt.backends.vulkan.physical import PhysicalDevice

    if why == "emulated":
        monkeypatch.setattr(Traits, "has_real_matrices", False)
    else:
        monkeypatch.setenv("CONVOLT_MATRICES", "0")
    monkeypatch.setattr(PhysicalDevice, "_matrix_shapes", lambda self: pytest.fail("they were queried"))
    device = GpuDevice(VulkanHost(PhysicalDevice(physical.handle, "vulkan:0")))
    assert device.info.matrix_size is None and "matrices" not in device.capabilities.features
    assert convolt.compile(ops.relu, device, "f16")(np.float32([-1, 2])).tolist() == [0, 2]
