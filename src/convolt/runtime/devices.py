"""Finding devices by name, and choosing one."""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from convolt.backends import metal, vulkan
from convolt.backends.base import Device, DeviceInfo
from convolt.backends.cpu.machine import cpu_info
from convolt.backends.gpu.host import Adapter
from convolt.errors import DeviceError, UsageError
from convolt.forks import require_own_driver, unlocked_after_fork
from convolt.notices import notices

_AUTO_ORDER = ("discrete", "integrated", "virtual")
_NAME = re.compile(r"(vulkan|metal|mtl)(?::?(\d+))?")
_opened: dict[str, Device] = {}
_opening = unlocked_after_fork(threading.RLock())


class Survey(NamedTuple):
    adapters: Sequence[Adapter]
    problems: Sequence[str]  # why a GPU interface gave no adapters


# Metal comes first, so that on a Mac `auto` takes it before the same GPU through MoltenVK.
_INTERFACES: tuple[Callable[[], Sequence[Adapter]], ...] = (metal.adapters, vulkan.adapters)


@functools.cache
def survey() -> Survey:
    require_own_driver()
    adapters: list[Adapter] = []
    problems = []
    for interface in _INTERFACES:
        try:
            adapters += interface()
        except DeviceError as error:
            problems.append(str(error))
    return Survey(adapters, problems)


def devices() -> list[DeviceInfo]:
    """Lists every device, with the CPU last."""
    return [*(adapter.info for adapter in survey().adapters), cpu_info()]


def canonical_name(name: str) -> str:
    """Returns our name for a device that exists, from ours or ggml's: `Vulkan0` gives `vulkan:0`."""
    spelled = name.strip().lower() if isinstance(name, str) else ""
    if spelled in ("auto", "cpu"):
        return spelled
    match = _NAME.fullmatch(spelled)
    names = [adapter.info.name for adapter in survey().adapters]
    if match:
        wanted = f"{'vulkan' if match[1] == 'vulkan' else 'metal'}:{int(match[2] or 0)}"
        if wanted in names:
            return wanted
    problems = "".join(f" ({problem})" for problem in survey().problems) if match else ""
    listed = ", ".join(f"{info.name} ({info.description})" for info in devices())
    raise UsageError(f"there is no device {name!r}{problems}; choose auto, {listed}")


def open_device(name: str | Device = "auto") -> Device:
    """Returns the one open instance of a device. A `Device` passes through."""
    if isinstance(name, Device):
        return name
    name = canonical_name(name)
    with _opening:
        if name not in _opened or _opened[name].is_lost:
            _opened[name] = _open(name)
        if _opened[name].info.name != "cpu":
            require_own_driver()
        return _opened[name]


@contextmanager
def opening_ahead(name: str) -> Iterator[None]:
    """Opens a GPU on another thread meanwhile. `open_device` waits for it, and gives any error or notice."""

    def open_gpu() -> None:
        with suppress(Exception):
            open_device(_hardware()[0].name if canonical_name(name) == "auto" else name)

    thread = threading.Thread(target=open_gpu, name="convolt-open")
    thread.start()
    try:
        yield
    finally:
        if not isinstance(sys.exception(), KeyboardInterrupt):  # which should not wait for a driver
            thread.join()


def _open(name: str) -> Device:
    if name == "auto":
        return _choose()
    # Devices are imported late: `import convolt` should not wait for all their selectors.
    if name == "cpu":
        from convolt.backends.cpu.device import CpuDevice

        return CpuDevice()
    from convolt.runtime.inspection.self_check import checked_device

    adapter = next(adapter for adapter in survey().adapters if adapter.info.name == name)
    return checked_device(adapter.open, lambda: open_device("cpu"))


def _hardware() -> list[DeviceInfo]:
    """Lists the GPUs in the order in which `auto` tries them."""
    found = [adapter.info for adapter in survey().adapters if adapter.info.kind in _AUTO_ORDER]
    return sorted(found, key=lambda info: _AUTO_ORDER.index(info.kind))


def _choose() -> Device:
    found, hardware = survey(), _hardware()
    for info in hardware:
        require_own_driver()  # a fork is no reason to pass over a GPU quietly
        try:
            return open_device(info.name)
        except DeviceError as error:
            notices.warning("convolt: passing over %s (%s): %s", info.name, info.description, error)
    only_software = "only a software driver was found" if found.adapters and not hardware else "no usable GPU"
    notices.warning("convolt: running on the CPU: %s", "; ".join(found.problems) or only_software)
    return open_device("cpu")
