"""Decides which of a device's memory types and heaps hold what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8  # the bits of VkMemoryPropertyFlags
MAPPABLE = VISIBLE | COHERENT
_ORDINARY = LOCAL | MAPPABLE | CACHED  # further bits mark protected, lazy and debugging memory
_LEAST_SHARE = 1 / 4  # of the largest heap. A smaller one is the display's, or a window onto another.


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int

    def has(self, flags: int) -> bool:
        return self.flags & flags == flags


class Heaps:
    """`is_shared` says that the GPU works in main memory, whichever heap it calls its own."""

    def __init__(self, types: Sequence[MemoryType], sizes: Sequence[int], is_shared: bool) -> None:
        self.is_shared = is_shared
        types = [each for each in types if not each.flags & ~_ORDINARY]
        if is_shared:
            large = [each for each in types if sizes[each.heap] >= _LEAST_SHARE * max(sizes)]
            # Outside its own heap, a GPU is slowed by memory that the CPU caches.
            self.for_tensors = sorted(
                large,
                key=lambda each: (
                    not each.has(LOCAL),
                    not each.has(MAPPABLE),
                    each.has(CACHED) != each.has(LOCAL),
                ),
            )
            self.used = sorted({each.heap for each in large})
        else:
            local = [each for each in types if each.has(LOCAL)]
            self.used = [max((each.heap for each in local), key=sizes.__getitem__)]
            self.for_tensors = [each for each in local if each.heap in self.used]
        mappable = (each for each in types if each.has(MAPPABLE))
        self.for_staging = sorted(mappable, key=lambda each: not each.has(CACHED))  # uncached reads crawl
        self.nbytes = sum(sizes[heap] for heap in self.used)
        self.largest_bytes = max(sizes[heap] for heap in self.used)
