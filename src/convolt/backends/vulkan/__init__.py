"""The Vulkan host."""

from __future__ import annotations

import functools

from convolt.backends.gpu.host import Adapter
from convolt.backends.vulkan.loader import import_vulkan
from convolt.errors import DeviceError
from convolt.forks import claim_driver


def adapters() -> list[Adapter]:
    """Lists every Vulkan device that can run our kernels."""
    try:
        import_vulkan()
    except OSError:
        raise DeviceError("no Vulkan loader is installed") from None
    except ImportError as error:
        raise DeviceError(f"the Python package `vulkan` does not import: {error}") from None
    from convolt.backends.vulkan.host import VulkanHost
    from convolt.backends.vulkan.physical import physical_devices

    claim_driver()
    return [
        Adapter(physical.info, functools.partial(VulkanHost, physical)) for physical in physical_devices()
    ]
