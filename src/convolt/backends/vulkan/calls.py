"""Small helpers over the `vulkan` package."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import vulkan as vk

from convolt.errors import DeviceError, OutOfMemoryError
from convolt.forks import driver_is_inherited, require_own_driver

Handle = Any  # a cffi pointer or struct

serials = itertools.count()  # tell objects apart for good, whereas a driver gives a handle out again


@contextlib.contextmanager
def checked(doing: str) -> Iterator[None]:
    """Surrounds calls to the driver. It refuses them after a fork, and turns their errors into ours."""
    require_own_driver()
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects) as error:
        raise OutOfMemoryError(f"Vulkan failed to {doing}: {type(error).__name__}") from None
    except (vk.VkError, vk.VkException) as error:
        raise DeviceError(f"Vulkan failed to {doing}: {type(error).__name__}") from None


def chain(*structs: Handle) -> Handle:
    """Links structs through `pNext` and returns the first. The caller must keep them all alive.

    The last may be one of ctypes, for an extension that the package lacks.
    """
    for struct, following in zip(structs, structs[1:], strict=False):  # noqa: RUF007
        is_ours = isinstance(following, ctypes.Structure)
        struct.pNext = vk.ffi.from_buffer(following) if is_ours else vk.ffi.addressof(following)
    return structs[0]


def destroy_with(owner: object, destroy: Callable[..., None], device: Handle, handle: Handle) -> None:
    """Destroys `handle` when `owner` is collected; but not at exit, when the driver may be gone."""
    weakref.finalize(owner, _destroy, destroy, device, handle).atexit = False


def _destroy(destroy: Callable[..., None], device: Handle, handle: Handle) -> None:
    if not driver_is_inherited():  # after a fork, the handle is still the parent's
        destroy(device, handle, None)


def text(characters: Handle) -> str:
    return str(vk.ffi.string(characters).decode(errors="replace"))
