"""Takes weights that the device holds out of main memory, by moving them to a file that has no name.

The worker writes the file and offers it. The plugin maps it in the memory's place, unless the buffer has been
written meanwhile, and then has the worker do the same. Whoever reads a weight later pages it back in.
"""

from __future__ import annotations

import functools
import math
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress

from convolt.backends.gpu.disk_cache import DiskCache
from convolt.errors import UsageError
from convolt.frontends.ggml.worker.channel import SocketChannel
from convolt.frontends.ggml.worker.regions import SharedRegion

DELAY_VARIABLE = "CONVOLT_GGML_RELEASE_AFTER"
_DEFAULT_DELAY = "10"  # seconds, so that a short run writes nothing
_SMALLEST = 16 << 20  # bytes that are worth a file
_DISK_RESERVE = 2 << 30  # bytes that are left for the user's own files
_PIECE = 32 << 20


@functools.cache
def release_delay() -> float:
    """The seconds between a buffer's last upload and its move."""
    text = os.environ.get(DELAY_VARIABLE) or _DEFAULT_DELAY
    if text != "never" and not text.replace(".", "", 1).isdecimal():
        raise UsageError(f'{DELAY_VARIABLE} is a number of seconds or "never", not {text!r}')
    return math.inf if text == "never" else float(text)


class WeightRelease:
    def __init__(self, channel: SocketChannel) -> None:
        self._channel = channel
        self._due: weakref.WeakKeyDictionary[SharedRegion, float] = weakref.WeakKeyDictionary()
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def schedule(self, region: SharedRegion) -> None:
        if region.size >= _SMALLEST and not region.is_in_file:
            with self._changed:
                self._due[region] = time.monotonic() + release_delay()
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with suppress(OSError):  # a full or read-only disk only costs memory
                self._offer_file(self._wait_for_one())

    def _wait_for_one(self) -> SharedRegion:
        with self._changed:
            while True:
                now = time.monotonic()
                if ready := next((region for region, due in self._due.items() if due <= now), None):
                    del self._due[ready]
                    return ready
                soonest = min(self._due.values(), default=math.inf)
                self._changed.wait(min(soonest - now, threading.TIMEOUT_MAX))

    def _offer_file(self, region: SharedRegion) -> None:
        folder = DiskCache().folder.parent
        folder.mkdir(parents=True, exist_ok=True)
        if region.is_in_file or shutil.disk_usage(folder).free < region.size + _DISK_RESERVE:
            return
        writes = region.count_writes(0, region.size)
        with tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, region.bytes.size, _PIECE):
                file.write(region.bytes[start : start + _PIECE].data)
                file.flush()
                os.fsync(file.fileno())
                # The write counts at the end stay in memory, as every compute reads them.
                if sys.platform == "linux" and start < region.size:
                    length = min(_PIECE, region.size - start)
                    os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)
            self._channel.offer(region.id, writes, file.fileno())
