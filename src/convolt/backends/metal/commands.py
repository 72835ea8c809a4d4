"""Records launches. A Metal command buffer runs only once, so a recording is a list, quick to encode.

Indirect command buffers could be replayed, but are known to crash on M1 and M2 and in virtual machines.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import Metal
import numpy as np

from convolt.backends.base import Recording
from convolt.backends.gpu.host import Dispatch, GpuBuffer
from convolt.backends.metal.calls import Handle, failure
from convolt.backends.metal.memory import MetalBuffer
from convolt.backends.metal.pipelines import MetalPipeline

ARGUMENTS_INDEX = 0
ARGUMENT_ALIGNMENT = 256  # the most that any Mac asks of an offset into constant memory

# The GPU runs one command buffer while Python encodes the next, and macOS ends one that takes too long.
DISPATCHES_PER_BUFFER = 32
# Where this share of them wait anyway, a serial encoder orders them, and saves a call for each barrier.
_SERIAL_SHARE = 0.75


class _Encoded(NamedTuple):
    state: Handle
    offset: int  # of its arguments
    groups: Handle
    threads: Handle
    waits: bool


class MetalRecording(Recording):
    def __init__(self, device: Handle, dispatches: Sequence[Dispatch], buffers: Sequence[GpuBuffer]) -> None:
        blocks, offsets = bytearray(), {}
        for block in dict.fromkeys(dispatch.arguments for dispatch in dispatches):
            offsets[block] = len(blocks)
            blocks += block + bytes(-len(block) % ARGUMENT_ALIGNMENT)
        self._arguments = MetalBuffer(device, len(blocks))
        self._arguments.bytes[: len(blocks)] = np.frombuffer(blocks, np.uint8)
        self._resources = [cast(MetalBuffer, buffer).handle for buffer in buffers]
        self._dispatches = []
        for dispatch in dispatches:
            pipeline, groups = cast(MetalPipeline, dispatch.pipeline), Metal.MTLSize(*dispatch.groups, 1)
            self._dispatches.append(
                _Encoded(
                    pipeline.handle, offsets[dispatch.arguments], groups, pipeline.threads, dispatch.waits
                )
            )

    def submit(self, queue: Handle, batch: int = DISPATCHES_PER_BUFFER) -> Iterator[Handle]:
        """Commits a command buffer for each `batch` dispatches, and yields it. Needs an autorelease pool."""
        for start in range(0, len(self._dispatches), batch):
            commands, dispatches = queue.commandBuffer(), self._dispatches[start : start + batch]
            is_serial = sum(dispatch.waits for dispatch in dispatches) >= _SERIAL_SHARE * len(dispatches)
            kind = Metal.MTLDispatchTypeSerial if is_serial else Metal.MTLDispatchTypeConcurrent
            encoder = commands.computeCommandEncoderWithDispatchType_(kind)
            try:
                self._encode(encoder, dispatches, is_serial)
            finally:
                encoder.endEncoding()  # Metal aborts the process if an open encoder is released
            commands.commit()
            yield commands

    def _encode(self, encoder: Handle, dispatches: Sequence[_Encoded], is_serial: bool) -> None:
        # Metal cannot see what an address refers to. Declaring the buffers makes them resident, and
        # orders this command buffer after the earlier ones that use them.
        usage = Metal.MTLResourceUsageRead | Metal.MTLResourceUsageWrite
        encoder.useResources_count_usage_(self._resources, len(self._resources), usage)
        encoder.setBuffer_offset_atIndex_(self._arguments.handle, 0, ARGUMENTS_INDEX)
        # PyObjC searches an object's classes whenever a method is named, so each is named once.
        wait, set_state = encoder.memoryBarrierWithScope_, encoder.setComputePipelineState_
        set_offset, run = (
            encoder.setBufferOffset_atIndex_,
            encoder.dispatchThreadgroups_threadsPerThreadgroup_,
        )
        bound = None
        for state, offset, groups, threads, waits in dispatches:
            if waits and not is_serial and bound is not None:
                wait(Metal.MTLBarrierScopeBuffers)
            if state is not bound:
                set_state(bound := state)
            set_offset(offset, ARGUMENTS_INDEX)
            run(groups, threads)


def finish(running: Sequence[Handle]) -> None:
    """Waits for all the command buffers, and then raises the first one's failure."""
    for commands in running:
        commands.waitUntilCompleted()
    for commands in running:
        if commands.status() != Metal.MTLCommandBufferStatusCompleted:
            raise failure(commands.error(), "run")
