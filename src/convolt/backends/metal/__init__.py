"""Runs the GPU kernels through Metal, by way of PyObjC."""

from __future__ import annotations

import functools
import platform

from convolt.backends.gpu.host import Adapter
from convolt.errors import DeviceError
from convolt.forks import claim_driver, kept_after_fork


def adapters() -> list[Adapter]:
    """Lists every Metal device that can run our kernels. Other systems than macOS have none."""
    if platform.system() != "Darwin":
        return []
    try:
        import Metal  # noqa: F401
    except ImportError:
        raise DeviceError("Metal needs a package: pip install pyobjc-framework-Metal") from None
    from convolt.backends.metal.host import MetalHost
    from convolt.backends.metal.physical import physical_devices

    claim_driver()
    found = map(kept_after_fork, physical_devices())
    return [Adapter(physical.info, functools.partial(MetalHost, physical)) for physical in found]
