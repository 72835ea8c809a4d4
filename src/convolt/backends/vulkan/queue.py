"""Runs commands on the device's queue.

Host data travels through two staging buffers of bounded size, which stay mapped: the host fills or empties
one while the device works on the other. Importing the arrays' own pages (VK_EXT_external_memory_host) is no
quicker: on an H200 it uploaded as fast at best, and filled a fresh result at half the rate.

A GPU that works in main memory needs no staging for what a call starts or ends with.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from convolt.backends.base import Command, DeviceCopy, Download, Place, RoundTrip, Transfer, Upload
from convolt.backends.host_copies import copy_each_in, copy_in, copy_out
from convolt.backends.vulkan.calls import Handle
from convolt.backends.vulkan.commands import (
    AFTER_EVERYTHING,
    BEFORE_HOST_READS,
    CommandBuffer,
    VulkanRecording,
)
from convolt.backends.vulkan.heaps import Heaps
from convolt.backends.vulkan.memory import StagingBuffer, VulkanBuffer, in_reach
from convolt.graph.memory import aligned
from convolt.recent import Recent

STAGING_BYTES = 16 * 2**20  # of each of the two buffers
_COPY_BYTES = 2**30  # so that no driver has to count a region in more than 32 bits
_FOREVER = 2**64 - 1
_POLLED_SECONDS = 0.016
_UNFINISHED = (vk.VK_NOT_READY, vk.VK_TIMEOUT)
_PREPARED_SUBMISSIONS = 16


class _Submission:
    """Command buffers as `vkQueueSubmit` takes them. It keeps only the `kept` ones alive."""

    def __init__(self, batch: Sequence[CommandBuffer], kept: Sequence[CommandBuffer] = ()) -> None:
        self.kept = list(kept)
        self._handles = vk.ffi.new("VkCommandBuffer[]", [commands.handle for commands in batch])
        self.info = vk.ffi.new("VkSubmitInfo*", {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO})
        self.info.commandBufferCount, self.info.pCommandBuffers = len(batch), self._handles


class _Batch:
    """The commands of one submit, with the staging buffer that their data goes through."""

    def __init__(self, device: Handle, heaps: Heaps) -> None:
        self.staging = StagingBuffer(device, heaps, STAGING_BYTES)
        self.fence = vk.ffi.new("VkFence[]", [vk.vkCreateFence(device, vk.VkFenceCreateInfo(), None)])
        self.clear()

    def clear(self) -> None:
        self.commands: list[CommandBuffer] = []
        self.copying: type | None = None  # the kind of copy that its last command buffer is taking
        self.staged = 0
        self.uploads: list[tuple[NDArray[Any], NDArray[np.uint8]]] = []
        self.downloads: list[tuple[NDArray[np.uint8], NDArray[np.uint8]]] = []
        self.is_running = False


class Queue:
    """Gathers as many commands into one submit as a staging buffer allows."""

    def __init__(self, device: Handle, family: int, heaps: Heaps, may_poll: bool) -> None:
        self._device = device
        self._family = family
        self._handle = vk.vkGetDeviceQueue(device, family, 0)
        self._filling, self._other = _Batch(device, heaps), _Batch(device, heaps)
        self._first = self._filling
        self._spare: list[CommandBuffer] = []
        self._prepared: Recent[Hashable, _Submission] = Recent(_PREPARED_SUBMISSIONS)
        self._may_poll = may_poll
        self._last_wait = 0.0
        self._lock = threading.Lock()
        self._before_host_reads = CommandBuffer(device, family)
        self._before_host_reads.begin()
        BEFORE_HOST_READS.record(self._before_host_reads.handle)
        self._before_host_reads.end()

    def execute(self, commands: Sequence[Command]) -> None:
        with self._lock:
            try:
                self._filling.clear()  # of whatever an interrupted call left
                self._other.clear()
                if key := _resident_key(commands):
                    self._run_whole(self._prepare(key, commands))
                    return
                first, last = _direct_copies(commands, Upload), _direct_copies(commands[::-1], Download)
                for array, memory in first:
                    copy_in(array, memory)
                for command in commands[len(first) : len(commands) - len(last)]:
                    self._add(command)
                if last:
                    self._end_copies()
                    self._filling.commands.append(self._before_host_reads)
                self._take_turns()
                self._finish(self._other)
                for array, memory in last:
                    copy_out(memory, array)
            except BaseException:  # a signal's handler may raise anything
                vk.lib.vkQueueWaitIdle(self._handle)  # the caller is about to free memory that is in use
                self._filling.clear()
                self._other.clear()
                raise

    def round_trip(
        self, inputs: Sequence[Transfer], recordings: Sequence[VulkanRecording], outputs: Sequence[Transfer]
    ) -> RoundTrip | None:
        """Records the copies too, so that a call is one prepared submit. Their bytes must fit in staging."""
        batch = self._first
        before, after = (CommandBuffer(self._device, self._family) for _ in range(2))
        staged: list[NDArray[np.uint8]] = []
        is_copied = {}
        for commands, transfers in (before, inputs), (after, outputs):  # the two sides share the buffer
            commands.begin()
            direct = [in_reach(place, storage.nbytes, commands is after) for storage, place in transfers]
            is_copied[commands] = any(memory is None for memory in direct)
            if not is_copied[commands]:
                staged += cast(list[NDArray[np.uint8]], direct)
                continue
            *starts, end = itertools.accumulate(
                (aligned(each.storage.nbytes) for each in transfers), initial=0
            )
            if end > batch.staging.nbytes:
                return None
            for (storage, place), start in zip(transfers, starts, strict=True):
                ends = (Place(batch.staging, start), place)
                commands.copy(*(ends if commands is before else ends[::-1]), storage.nbytes)
                staged.append(batch.staging.bytes[start : start + storage.nbytes])
        BEFORE_HOST_READS.record(after.handle)
        before.end()
        after.end()
        submission = _Submission(whole := [*[before] * is_copied[before], *recordings, after], whole)
        staged_inputs, staged_outputs = staged[: len(inputs)], staged[len(inputs) :]

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            with self._lock:
                for source, memory in zip(sources, staged_inputs, strict=True):
                    copy_in(source, memory)
                self._run_whole(submission)
                for memory, target in zip(staged_outputs, targets, strict=True):
                    copy_out(memory, target)

        return run

    def replay(self, recording: VulkanRecording) -> Callable[[], None]:
        """Prepares the submission of a recording that needs no copies."""
        submission = _Submission([recording], [recording])

        def run() -> None:
            with self._lock:
                self._run_whole(submission)

        return run

    def _run_whole(self, submission: _Submission) -> None:
        """Submits and waits. However that ends, the device is then done with the memory."""
        try:
            self._start(submission, self._first)
            self._wait(self._first)
        except BaseException:
            vk.lib.vkQueueWaitIdle(self._handle)
            raise

    def _prepare(self, key: Hashable, commands: Sequence[Command]) -> _Submission:
        """Records the copies of a call that stays on the device, unless a recent call had the same."""
        if key in self._prepared:
            return self._prepared.use(key)
        if len(self._prepared) == _PREPARED_SUBMISSIONS:
            self._spare += self._prepared.pop(next(iter(self._prepared))).kept
        for command in commands:
            self._add(command)
        self._end_copies()
        batch = self._filling.commands
        copies = [each for each in batch if not isinstance(each, VulkanRecording)]
        submission = self._prepared[key] = _Submission(batch, copies)
        self._filling.clear()  # or it would keep the recordings, and their memory
        return submission

    def _add(self, command: Command) -> None:
        match command:
            case Upload(source, target) if source.nbytes <= self._first.staging.nbytes:
                self._upload(source, target)
            case Upload(source, target):
                for piece, place in self._pieces(np.ascontiguousarray(source), target):
                    self._upload(piece, place)
            case Download(source, target):
                for piece, place in self._pieces(target, source):
                    staged, memory = self._stage(piece.nbytes)
                    self._copy(Download, place, staged, piece.nbytes)
                    self._filling.downloads.append((memory, piece))
            case DeviceCopy(source, target, nbytes):
                self._copy(DeviceCopy, source, target, nbytes)
            case VulkanRecording():
                self._end_copies()
                self._filling.commands.append(command)

    def _pieces(self, array: NDArray[Any], place: Place) -> list[tuple[NDArray[np.uint8], Place]]:
        data, size = array.reshape(-1).view(np.uint8), self._first.staging.nbytes
        return [
            (data[at : at + size], Place(place.buffer, place.offset + at)) for at in range(0, len(data), size)
        ]

    def _upload(self, source: NDArray[Any], target: Place) -> None:
        staged, memory = self._stage(source.nbytes)
        self._filling.uploads.append((source, memory))
        self._copy(Upload, staged, target, source.nbytes)

    def _stage(self, nbytes: int) -> tuple[Place, NDArray[np.uint8]]:
        if self._filling.staged + nbytes > self._filling.staging.nbytes:
            self._take_turns()
        batch = self._filling
        start, batch.staged = batch.staged, aligned(batch.staged + nbytes)
        return Place(batch.staging, start), batch.staging.bytes[start : start + nbytes]

    def _copy(self, kind: type, source: Place, target: Place, nbytes: int) -> None:
        batch = self._filling
        if not nbytes:
            return
        if batch.copying is None:
            batch.commands.append(
                self._spare.pop() if self._spare else CommandBuffer(self._device, self._family)
            )
            batch.commands[-1].begin()
        elif batch.copying is not kind:
            AFTER_EVERYTHING.record(batch.commands[-1].handle)
        batch.copying = kind
        for at in range(0, nbytes, _COPY_BYTES):
            here, there = (Place(place.buffer, place.offset + at) for place in (source, target))
            batch.commands[-1].copy(here, there, min(nbytes - at, _COPY_BYTES))

    def _end_copies(self) -> None:
        batch = self._filling
        if batch.copying is not None:
            BEFORE_HOST_READS.record(batch.commands[-1].handle)
            batch.commands[-1].end()
            batch.copying = None

    def _take_turns(self) -> None:
        """Starts the batch that was being filled, and goes on with the other once that has run."""
        self._end_copies()
        copy_each_in(self._filling.uploads)
        self._start(_Submission(self._filling.commands), self._filling)
        self._filling.is_running = True
        self._filling, self._other = self._other, self._filling
        self._finish(self._filling)

    def _finish(self, batch: _Batch) -> None:
        if batch.is_running:
            self._wait(batch)
            for memory, target in batch.downloads:
                copy_out(memory, target)
            copies = (each for each in batch.commands if not isinstance(each, VulkanRecording))
            self._spare += [each for each in copies if each is not self._before_host_reads]
            batch.clear()

    def _start(self, submission: _Submission, batch: _Batch) -> None:
        _check(vk.lib.vkResetFences(self._device, 1, batch.fence))
        _check(vk.lib.vkQueueSubmit(self._handle, 1, submission.info, batch.fence[0]))

    def _wait(self, batch: _Batch) -> None:
        """Polls for a while. If the last submission took long, it first sleeps for most of that time.

        A thread that sleeps to the end loses 0.3 ms to waking and cold caches.
        """
        start, status = time.perf_counter(), vk.VK_NOT_READY
        if self._may_poll:
            if self._last_wait > _POLLED_SECONDS:
                status = self._sleep(batch, round((self._last_wait - _POLLED_SECONDS / 2) * 1e9))
            deadline = time.perf_counter() + _POLLED_SECONDS
            while status in _UNFINISHED and time.perf_counter() < deadline:
                status = vk.lib.vkGetFenceStatus(self._device, batch.fence[0])
        if status in _UNFINISHED:
            status = self._sleep(batch, _FOREVER)
        self._last_wait = time.perf_counter() - start
        _check(status)

    def _sleep(self, batch: _Batch, nanoseconds: int) -> int:
        return int(vk.lib.vkWaitForFences(self._device, 1, batch.fence, True, nanoseconds))


def _resident_key(commands: Sequence[Command]) -> tuple[Hashable, ...]:
    """Tells apart calls that stay on the device. It is empty for any other call."""
    key: list[Hashable] = []
    for command in commands:
        if isinstance(command, VulkanRecording):
            key.append(command.serial)
        elif isinstance(command, DeviceCopy):
            source, target = (cast(VulkanBuffer, place.buffer) for place in (command.source, command.target))
            key.append(
                (source.serial, command.source.offset, target.serial, command.target.offset, command.nbytes)
            )
        else:
            return ()
    return tuple(key)


def _direct_copies(commands: Sequence[Command], kind: type) -> list[tuple[NDArray[Any], NDArray[np.uint8]]]:
    """Pairs arrays with device memory, while the commands are copies of one kind that the CPU can do."""
    pairs = []
    for command in commands:
        match command:
            case Upload(array, place) | Download(place, array) if isinstance(command, kind):
                if (memory := in_reach(place, array.nbytes, kind is Download)) is None:
                    break
                pairs.append((array, memory))
            case _:
                break
    return pairs


def _check(result: int) -> None:
    if result != vk.VK_SUCCESS:
        raise vk.exception_codes.get(result, vk.VkError)
