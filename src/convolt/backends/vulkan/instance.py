"""Starts Vulkan's drivers. It imports little, so that a command can do this while it imports the rest."""

from __future__ import annotations

import functools
import threading
from contextlib import suppress
from typing import Any

from convolt.backends.vulkan.loader import import_vulkan
from convolt.errors import DeviceError
from convolt.forks import claim_driver, unlocked_after_fork

_PORTABLE_DRIVERS = "VK_KHR_portability_enumeration"
_starting = unlocked_after_fork(threading.Lock())


def instance() -> Any:
    """Returns this process's Vulkan instance, which the first call creates."""
    with _starting:
        return _created()


def start_drivers() -> None:
    """Creates the instance ahead of its use. Whoever then uses it gets any error."""
    with suppress(Exception):
        instance()


@functools.cache
def _created() -> Any:
    try:
        import_vulkan()
    except OSError:
        raise DeviceError("no Vulkan loader is installed") from None
    except ImportError as error:
        raise DeviceError(f"the Python package `vulkan` does not import: {error}") from None
    import vulkan as vk

    from convolt.backends.vulkan.calls import checked

    claim_driver()
    application = vk.VkApplicationInfo(pApplicationName="convolt", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    with checked("list its devices"):
        # The loader hides drivers that are built on another interface, as MoltenVK is, unless it is asked.
        offered = vk.vkEnumerateInstanceExtensionProperties(None)
        portable = any(each.extensionName == _PORTABLE_DRIVERS for each in offered)
        info = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=application,
            ppEnabledExtensionNames=[_PORTABLE_DRIVERS] if portable else [],
        )
        try:
            created = vk.vkCreateInstance(info, None)
        except vk.VkErrorIncompatibleDriver:
            raise DeviceError("no Vulkan driver is installed") from None
        vk.vkEnumeratePhysicalDevices(created)  # which is when some drivers wake their GPUs
    return created
