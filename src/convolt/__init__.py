"""Convolution networks on any GPU: Vulkan, Metal, or the CPU when there is none."""

from importlib import import_module
from typing import TYPE_CHECKING

from convolt.errors import DeviceError, Error, FileError, OutOfMemoryError, UnsupportedError, UsageError

# The other names are imported at their first use, so that a command imports only what it needs.
_HOMES = {
    "DeviceArray": "runtime.device_array",
    "DeviceInfo": "backends.base",
    "Model": "models.model",
    "Prediction": "models.model",
    "Profile": "runtime.inspection.profile",
    "Program": "runtime.program",
    "Quantized": "formats.quantized",
    "Tensor": "graph.tensor",
    "compile": "runtime.program",
    "devices": "runtime.devices",
    "from_torch": "frontends.pytorch",
    "load": "models.loading",
    "quantize": "formats.quantized",
    "read_gguf": "formats.gguf_file",
}

if TYPE_CHECKING:
    from convolt import ops
    from convolt.backends.base import DeviceInfo
    from convolt.formats.gguf_file import read_gguf
    from convolt.formats.quantized import Quantized, quantize
    from convolt.frontends.pytorch import from_torch
    from convolt.graph.tensor import Tensor
    from convolt.models.loading import load
    from convolt.models.model import Model, Prediction
    from convolt.runtime.device_array import DeviceArray
    from convolt.runtime.devices import devices
    from convolt.runtime.inspection.profile import Profile
    from convolt.runtime.program import Program, compile
else:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return import_module("convolt.ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'convolt' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"convolt.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "FileError",
    "Model",
    "OutOfMemoryError",
    "Prediction",
    "Profile",
    "Program",
    "Quantized",
    "Tensor",
    "UnsupportedError",
    "UsageError",
    "compile",
    "devices",
    "from_torch",
    "load",
    "ops",
    "quantize",
    "read_gguf",
]
