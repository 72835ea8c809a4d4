"""Finds the CPU's name and the size of its memory, without starting a process."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from convolt.backends.base import DeviceInfo


def cpu_info() -> DeviceInfo:
    return DeviceInfo("cpu", processor_name(), "cpu", f"NumPy {np.__version__}", memory_bytes())


@functools.cache
def processor_name() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
            sysctl = ctypes.CDLL(None).sysctlbyname
            if not sysctl(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0)):
                return name.value.decode()
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return os.environ.get("PROCESSOR_IDENTIFIER") or f"{platform.machine()} CPU"


def memory_bytes() -> int:
    """Gives the size of the machine's physical memory."""
    import psutil

    return int(psutil.virtual_memory().total)
