"""Watches a device's memory, and makes its allocations fail."""

import weakref

from convolt.errors import OutOfMemoryError


class Watch:
    """Counts the buffers that a device hands out from now on. It fails the allocations numbered in `failing`,
    and any that would pass `capacity`."""

    def __init__(self, device, monkeypatch, failing=(), capacity=None):
        self.alive, self.peak, self.allocations = weakref.WeakKeyDictionary(), 0, 0
        self.alive_after_failure = []
        allocate, adopt = device.allocate, device.adopt

        def watched(nbytes):
            self.allocations += 1
            if self.allocations - 1 in failing:
                self.alive_after_failure.append(self.nbytes)
            if self.allocations in failing or (capacity and self.nbytes + nbytes > capacity):
                raise OutOfMemoryError(f"the driver refused {nbytes} bytes")
            buffer = allocate(nbytes)
            self.alive[buffer] = nbytes
            self.peak = max(self.peak, self.nbytes)
            return buffer

        def adopted(memory):
            buffer = adopt(memory)
            self.alive[buffer] = memory.nbytes
            self.peak = max(self.peak, self.nbytes)
            return buffer

        monkeypatch.setattr(device, "allocate", watched)
        monkeypatch.setattr(device, "adopt", adopted)

    @property
    def nbytes(self):
        return sum(self.alive.values())
