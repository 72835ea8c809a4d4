"""Selects the launches of `FromPixels` and `ToPixels`."""

from __future__ import annotations

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, selectors
from convolt.backends.gpu.selectors.operands import divisor, five_axes, operand, type_code
from convolt.graph.definitions.pixels import LUMA, FromPixels, ToPixels
from convolt.graph.step import Step
from convolt.graph.view import View


@selectors.register(FromPixels)
def select_from_pixels(step: Step[FromPixels], target: KernelTarget) -> list[GpuLaunch]:
    (pixels,), output = step.inputs, step.output
    if not output.is_dense:
        raise Refusal("floats made from pixels must be dense")
    constants = {"SAMPLE_BITS": _sample_bits(pixels), "OUTPUT_FORMAT": type_code(output)}
    arguments = {"input": pixels, "output": {"address": output}, "threads": output.size}
    return [launch_threads(target.kernel("from_pixels"), output.size, constants, arguments, output)]


@selectors.register(ToPixels)
def select_to_pixels(step: Step[ToPixels], target: KernelTarget) -> list[GpuLaunch]:
    pixels, (_, columns, channels) = step.output, step.output.shape
    words = ceil_div(pixels.storage.nbytes, 4)
    constants = {"SAMPLE_BITS": _sample_bits(pixels), "CHANNELS": channels}
    arguments = {
        "columns": divisor(columns),
        "luma": (*LUMA, 0.0),
        "output": pixels,
        "samples": pixels.size,
        "threads": words,
    }
    for name, planes in zip(("colour", "alpha"), step.inputs, strict=False):
        constants[f"{name.upper()}_FORMAT"] = type_code(planes)
        arguments[name] = operand(five_axes(planes.unsqueezed(0)))
    return [launch_threads(target.kernel("to_pixels"), words, constants, arguments, pixels)]


def _sample_bits(pixels: View) -> int:
    """The kernels move whole words, so the pixels cannot share their storage with others."""
    if not pixels.is_dense or pixels.dtype.nbytes(pixels.size) != pixels.storage.nbytes:
        raise Refusal("pixels must be dense, and alone in their storage")
    return 8 * pixels.dtype.block_bytes
