"""An open Vulkan device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import vulkan as vk

from convolt.backends.base import Command, Place, Recording, RegisterUse, RoundTrip, Transfer, Upload
from convolt.backends.gpu.host import Dispatch, GpuBuffer, Host, Pipeline
from convolt.backends.gpu.library import Kernel
from convolt.backends.vulkan.calls import Handle, checked
from convolt.backends.vulkan.commands import (
    ARGUMENT_ALIGNMENT,
    ARGUMENT_RANGE,
    BEFORE_HOST_READS,
    Barrier,
    VulkanRecording,
)
from convolt.backends.vulkan.memory import StagingBuffer, VulkanBuffer
from convolt.backends.vulkan.physical import PhysicalDevice
from convolt.backends.vulkan.pipelines import PipelineFactory
from convolt.backends.vulkan.queue import Queue
from convolt.errors import DeviceError
from convolt.forks import require_own_driver


class VulkanHost(Host):
    def __init__(self, physical: PhysicalDevice) -> None:
        self.info = physical.info
        self.capabilities = physical.capabilities
        self._physical = physical
        with checked(f"open {self.info.description}"):
            self._device, self._family = physical.create_device()
            self._pipelines = PipelineFactory(self._device, physical)
            # Other kinds of GPU share the CPU's cores or its power.
            self._queue = Queue(self._device, self._family, physical.heaps, self.info.kind == "discrete")

    def allocate(self, nbytes: int) -> VulkanBuffer:
        heaps = self._physical.heaps
        return VulkanBuffer(self._device, heaps.for_tensors, nbytes, maps=heaps.is_shared)

    def allocate_mapped(self, nbytes: int) -> StagingBuffer:
        return StagingBuffer(self._device, self._physical.heaps, nbytes)

    def free_bytes(self) -> int | None:
        return self._physical.free_bytes()

    def create_pipeline(self, kernel: Kernel, constants: Mapping[int, int]) -> Pipeline:
        require_own_driver()  # ahead of the disk cache and its lock
        return self._pipelines.create(kernel, constants, self.capabilities.reports_spills)

    def register_use(self, kernel: Kernel, constants: Mapping[int, int]) -> RegisterUse | None:
        if "statistics" not in self.capabilities.features:
            return None
        require_own_driver()
        return self._pipelines.create(kernel, constants, with_statistics=True).register_use

    def execute(self, commands: Sequence[Command]) -> None:
        self._run(self._queue.execute, commands)

    def round_trip(
        self, inputs: Sequence[Transfer], recordings: Sequence[Recording], outputs: Sequence[Transfer]
    ) -> RoundTrip | None:
        with checked("record"):
            prepared = self._queue.round_trip(inputs, cast(Sequence[VulkanRecording], recordings), outputs)
        return prepared and functools.partial(self._run, prepared)

    def mapped_call(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> Callable[[], None]:
        (recording,) = self.record_each([dispatches], buffers, last=BEFORE_HOST_READS)
        return functools.partial(self._run, self._queue.replay(recording))

    def _run(self, submit: Callable[..., None], *arguments: object) -> None:
        if self.is_lost:
            raise DeviceError(f"{self.info.name} was lost earlier; load or compile again to reopen it")
        require_own_driver()
        try:
            submit(*arguments)
        except vk.VkErrorDeviceLost:
            self.is_lost = True
            cause = "its driver reset it, or it failed"
            raise DeviceError(f"{self.info.name} ({self.info.description}) was lost: {cause}") from None
        except (vk.VkError, vk.VkException):
            with checked("run"):  # only now, as it would take a tenth of a brief call
                raise

    def record(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> VulkanRecording:
        return self.record_each([dispatches], buffers)[0]

    def record_each(
        self,
        runs: Sequence[Sequence[Dispatch]],
        buffers: Sequence[GpuBuffer],
        timestamps: Handle = None,
        last: Barrier | None = None,
    ) -> list[VulkanRecording]:
        """Records each run. Their arguments share a buffer, as a driver may allow only 4096 allocations."""
        blocks, offsets = bytearray(), {}
        for block in dict.fromkeys(dispatch.arguments for run in runs for dispatch in run):
            offsets[block] = len(blocks)
            blocks += block + bytes(-len(block) % ARGUMENT_ALIGNMENT)
        arguments = self.allocate(len(blocks) + ARGUMENT_RANGE)
        self.execute([Upload(np.frombuffer(blocks, np.uint8), Place(arguments))])
        with checked("record"):
            recordings = [
                VulkanRecording(self._device, self._family, self._pipelines, arguments) for _ in runs
            ]
            for recording, dispatches in zip(recordings, runs, strict=True):
                recording.keeps += buffers
                recording.begin()
                recording.dispatch(dispatches, offsets, timestamps)
                if last:
                    last.record(recording.handle)
                recording.end()
        return recordings

    def profile(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> list[float]:
        if not self._physical.timestamp_bits:
            raise DeviceError(f"{self.info.description} has no clock to profile with")
        ticks = vk.ffi.new("uint64_t[]", len(dispatches) + 1)
        with checked("profile"):
            info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=len(ticks))
            pool = vk.vkCreateQueryPool(self._device, info, None)
            try:
                self.execute(self.record_each([dispatches], buffers, pool))
                flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
                vk.vkGetQueryPoolResults(self._device, pool, 0, len(ticks), 8 * len(ticks), ticks, 8, flags)
            finally:
                vk.vkDestroyQueryPool(self._device, pool, None)
        wrap, period = 2**self._physical.timestamp_bits, self._physical.limits.timestampPeriod * 1e-9
        return [(end - start) % wrap * period for start, end in itertools.pairwise(ticks)]
