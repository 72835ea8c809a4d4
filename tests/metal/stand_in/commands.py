"""Buffers, and the command buffers that run on them.

Work runs as late and as far out of order as Metal allows: only once it is waited for, and backwards
between two barriers. So a missing wait or barrier gives a wrong result.
"""

import ctypes
import mmap
import threading
import time
import weakref
from collections import deque
from typing import NamedTuple

from metal.stand_in.compiler import machine
from metal.stand_in.objects import Enums, MTLSize, NSError, NSObject, require
from metal.stand_in.shaders import MTLComputePipelineState

_BINDING_ALIGNMENT = 16
_BINDINGS = 31
_NO_ACCESS = 0
_machine_in_use = threading.Lock()


class _VarList:
    """PyObjC's wrapper of a pointer without a length."""

    def __init__(self, address, length):
        self._address, self._length = address, length

    def as_buffer(self, count):
        require(count <= self._length, "the view is longer than the buffer")
        return memoryview((ctypes.c_char * count).from_address(self._address))


class MTLBuffer(NSObject):
    """It ends within 16 bytes of a page that faults."""

    def __init__(self, length):
        self._length = length
        self._mapped = length + -length % mmap.PAGESIZE
        self._start = (self._mapped - length) // 16 * 16
        self._cpu, self._gpu = ctypes.c_void_p(), ctypes.c_void_p()
        machine().stand_in_map(self._mapped, ctypes.byref(self._cpu), ctypes.byref(self._gpu))
        weakref.finalize(self, machine().stand_in_unmap, self._mapped, self._cpu, self._gpu)

    def contents(self):
        return _VarList(self._cpu.value + self._start, self._length)

    def gpuAddress(self):
        return self._gpu.value + self._start

    def _allow(self, protection):
        machine().stand_in_protect(self._mapped, self._gpu, protection)


class MTLResidencySetDescriptor(NSObject):
    pass


class MTLResidencySet(NSObject):
    """While it is requested, its committed buffers are in `wired`."""

    def __init__(self, wired):
        self._wired, self._added, self._committed = wired, set(), set()

    def addAllocation_(self, buffer):
        self._added.add(buffer)

    def removeAllAllocations(self):
        self._added.clear()

    def commit(self):
        self._committed = set(self._added)

    def requestResidency(self):
        self._wired |= self._committed

    def endResidency(self):
        self._wired -= self._committed


class _Dispatch(NamedTuple):
    function: object
    addresses: object
    groups: MTLSize
    threads: int


class MTLComputeCommandEncoder(NSObject):
    def __init__(self, is_serial):
        self._is_serial = is_serial
        self._is_open = True
        self._state = None
        self._bindings = {}
        self._resident = {}
        self._stretches = [[]]  # of dispatches with no barrier between them

    def endEncoding(self):
        require(self._is_open, "the encoder has ended")
        self._is_open = False

    def setComputePipelineState_(self, state):
        require(isinstance(state, MTLComputePipelineState), "that is no pipeline")
        self._state = state

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        require(0 <= index < _BINDINGS, f"{index} is no buffer index")
        require(offset % _BINDING_ALIGNMENT == 0, f"the offset {offset} is misaligned")
        self._bindings[index] = buffer, offset
        self._resident.setdefault(buffer, mmap.PROT_READ)

    def setBufferOffset_atIndex_(self, offset, index):
        require(index in self._bindings, f"no buffer is bound at index {index}")
        self.setBuffer_offset_atIndex_(self._bindings[index][0], offset, index)

    def useResources_count_usage_(self, resources, count, usage):
        require(count == len(resources), "the count is not the array's")
        writes = usage & Enums.MTLResourceUsageWrite
        self._resident |= dict.fromkeys(resources, mmap.PROT_READ | (mmap.PROT_WRITE if writes else 0))

    def memoryBarrierWithScope_(self, scope):
        require(scope == Enums.MTLBarrierScopeBuffers, "a compute barrier is for buffers")
        self._stretches.append([])

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups, threads):
        require(self._is_open and self._state, "a dispatch needs an open encoder and a pipeline")
        require(min(*groups, *threads) > 0, "a dispatch is empty")
        require(groups.depth == threads.height == threads.depth == 1, "that shape of grid is not modelled")
        require(threads.width <= self._state._threads, "the threadgroup is over the pipeline's limit")
        function, addresses = self._state._function, (ctypes.c_void_p * _BINDINGS)()
        for index, needed in function._buffer_bytes.items():
            require(index in self._bindings, f"no buffer is bound at index {index}")
            buffer, offset = self._bindings[index]
            require(offset + needed <= buffer._length, f"the buffer at index {index} is too short")
            addresses[index] = buffer.gpuAddress() + offset
        if self._is_serial:
            self._stretches.append([])
        self._stretches[-1].append(_Dispatch(function, addresses, groups, threads.width))

    def _run(self, executed):
        """Returns the first fault, if any."""
        try:
            for buffer, protection in self._resident.items():
                buffer._allow(protection)
            for stretch in self._stretches:
                for function, addresses, groups, threads in reversed(stretch):
                    executed.add(function._library._source)
                    sizes = groups.width, groups.height, threads, function._threadgroup_bytes
                    if fault := machine().stand_in_dispatch(function._specialised(), addresses, *sizes):
                        return fault.decode()
            return None
        finally:
            for buffer in self._resident:
                buffer._allow(_NO_ACCESS)


class MTLCommandBuffer(NSObject):
    def __init__(self, queue):
        self._queue = queue
        self._encoder = self._error = None
        self._status = Enums.MTLCommandBufferStatusNotEnqueued
        self._start = self._end = 0.0

    def computeCommandEncoderWithDispatchType_(self, dispatch_type):
        require(self._encoder is None, "only one encoder to a command buffer is modelled")
        self._encoder = MTLComputeCommandEncoder(dispatch_type == Enums.MTLDispatchTypeSerial)
        return self._encoder

    def commit(self):
        require(self._status == Enums.MTLCommandBufferStatusNotEnqueued, "it was committed before")
        require(not self._encoder._is_open, "its encoder has not ended")
        self._status = Enums.MTLCommandBufferStatusCommitted
        self._queue._pending.append(self)

    def waitUntilCompleted(self):
        require(self._status != Enums.MTLCommandBufferStatusNotEnqueued, "this would wait for ever")
        with _machine_in_use:
            while self._status == Enums.MTLCommandBufferStatusCommitted:
                self._queue._pending.popleft()._run()

    def status(self):
        return self._status

    def error(self):
        return self._error

    def GPUStartTime(self):
        return self._start

    def GPUEndTime(self):
        return self._end

    def _run(self):
        self._start = time.perf_counter()
        fault = self._encoder._run(self._queue._executed)
        self._end = time.perf_counter()
        self._error = fault and NSError(fault)
        self._status = Enums.MTLCommandBufferStatusError if fault else Enums.MTLCommandBufferStatusCompleted


class MTLCommandQueue(NSObject):
    def __init__(self, executed):
        self._pending = deque()
        self._executed = executed

    def commandBuffer(self):
        return MTLCommandBuffer(self)
