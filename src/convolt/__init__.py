"""Convolution networks on any GPU: Vulkan, Metal, or the CPU when there is none."""

from convolt import ops
from convolt.backends.base import DeviceInfo
from convolt.errors import DeviceError, Error, FileError, OutOfMemoryError, UnsupportedError, UsageError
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
