"""The Vulkan host."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from convolt.backends.vulkan import instance

if TYPE_CHECKING:
    from convolt.backends.gpu.host import Adapter


def adapters() -> list[Adapter]:
    """Lists every Vulkan device that can run our kernels."""
    instance.instance()
    from convolt.backends.gpu.host import Adapter
    from convolt.backends.vulkan.host import VulkanHost
    from convolt.backends.vulkan.physical import physical_devices

    return [
        Adapter(physical.info, functools.partial(VulkanHost, physical)) for physical in physical_devices()
    ]
