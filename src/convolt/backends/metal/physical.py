"""Finds the Metal devices and reads what they can do."""

from __future__ import annotations

import platform

import Metal
import objc

from convolt.backends.base import DeviceInfo
from convolt.backends.gpu.host import MATRIX_LANES, Capabilities, matrices_are_allowed
from convolt.backends.metal.calls import Handle
from convolt.errors import DeviceError

UNTRIED = "Metal has not yet run on Apple hardware; `convolt report` prints what a bug report needs."

# What Vulkan makes optional, the Metal Shading Language always has.
_FEATURES = frozenset({"int16", "float16", "storage16", "memory_model", "matrices"})
_MAX_SHARED_BYTES = 32 * 2**10
_REGISTERS = 128
_ASSUMED_CORES = {"Pro": 16, "Max": 32, "Ultra": 64}  # and 8 for a plain chip; Metal does not say


def physical_devices() -> list[PhysicalDevice]:
    with objc.autorelease_pool():
        usable = filter(_is_usable, Metal.MTLCopyAllDevices())
        found = [PhysicalDevice(handle, f"metal:{index}") for index, handle in enumerate(usable)]
    if not found:
        raise DeviceError("Metal needs Apple silicon and macOS 13 or later")
    return found


def _is_usable(handle: Handle) -> bool:
    """Says whether a device is Apple's own GPU with Metal 3.

    Buffer addresses came with Metal 3, and other makers' GPUs would reach shared buffers over the bus.
    """
    if _is_virtual(handle):  # it reports a far older family than the chip behind it
        return platform.machine() == "arm64" and bool(objc.macos_available(15, 0))
    return all(map(handle.supportsFamily_, (Metal.MTLGPUFamilyMetal3, Metal.MTLGPUFamilyApple7)))


def _is_virtual(handle: Handle) -> bool:
    return "Paravirtual" in handle.name()


class PhysicalDevice:
    def __init__(self, handle: Handle, name: str) -> None:
        self.handle = handle
        description = str(handle.name())
        has_matrices = matrices_are_allowed() and handle.supportsFamily_(Metal.MTLGPUFamilyApple7)
        self.capabilities = Capabilities(
            language="metal",
            features=_FEATURES,
            matrix_sizes=frozenset({8} if has_matrices else ()),
            lanes=MATRIX_LANES,
            shared_bytes=min(handle.maxThreadgroupMemoryLength(), _MAX_SHARED_BYTES),
            max_threads=handle.maxThreadsPerThreadgroup().width,
            max_buffer_bytes=handle.maxBufferLength(),
            cores=_ASSUMED_CORES.get(description.rpartition(" ")[2], 8),
            registers=_REGISTERS,
        )
        self.info = DeviceInfo(
            name,
            description,
            "virtual" if _is_virtual(handle) else "integrated",
            f"macOS {platform.mac_ver()[0]}".strip(),
            handle.recommendedMaxWorkingSetSize(),
            self.capabilities.matrix_size,
            UNTRIED,
        )
