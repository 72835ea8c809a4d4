"""An open Metal device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import objc

from convolt.backends.base import Command, DeviceCopy, Download, Upload
from convolt.backends.gpu.host import Dispatch, GpuBuffer, Host, Pipeline
from convolt.backends.gpu.library import Kernel
from convolt.backends.host_copies import copy_in, copy_out
from convolt.backends.metal.commands import MetalRecording, finish
from convolt.backends.metal.memory import MetalBuffer, bytes_at
from convolt.backends.metal.physical import PhysicalDevice
from convolt.backends.metal.pipelines import PipelineFactory
from convolt.errors import DeviceError
from convolt.forks import kept_after_fork, require_own_driver


class MetalHost(Host):
    def __init__(self, physical: PhysicalDevice) -> None:
        require_own_driver()
        kept_after_fork(self)
        self.info = physical.info
        self.capabilities = physical.capabilities
        self._device = physical.handle
        self._pipelines = PipelineFactory(self._device)
        with objc.autorelease_pool():
            self._queue = self._device.newCommandQueue()
        if self._queue is None:
            raise DeviceError(f"Metal failed to open {self.info.description}")

    def allocate(self, nbytes: int) -> MetalBuffer:
        require_own_driver()
        return kept_after_fork(MetalBuffer(self._device, nbytes))

    def create_pipeline(self, kernel: Kernel, constants: Mapping[int, int]) -> Pipeline:
        require_own_driver()
        return kept_after_fork(self._pipelines.create(kernel, constants))

    def record(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> MetalRecording:
        require_own_driver()
        return kept_after_fork(MetalRecording(self._device, dispatches, buffers))

    def execute(self, commands: Sequence[Command]) -> None:
        """Runs the commands. The CPU does the copies, as the GPU is idle between recordings."""
        require_own_driver()
        for command in commands:
            match command:
                case Upload(source, target):
                    copy_in(source, bytes_at(target, source.nbytes))
                case Download(source, target):
                    copy_out(bytes_at(source, target.nbytes), target)
                case DeviceCopy(source, target, nbytes):
                    bytes_at(target, nbytes)[:] = bytes_at(source, nbytes)
                case MetalRecording():
                    self._run(command)

    def _run(self, recording: MetalRecording) -> None:
        running = []
        with objc.autorelease_pool():
            try:
                for commands in recording.submit(self._queue):
                    running.append(commands)
            finally:
                finish(running)  # after Ctrl-C too, or the next call would write to memory that is in use

    def profile(self, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> list[float]:
        """Times each dispatch in a command buffer of its own, as Apple's GPUs read no clock within one."""
        seconds, recording = [], self.record(dispatches, buffers)
        with objc.autorelease_pool():
            for commands in recording.submit(self._queue, batch=1):
                finish([commands])
                seconds.append(commands.GPUEndTime() - commands.GPUStartTime())
        return seconds
