"""Converts between a picture's own samples and floats from 0 to 1."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.backends.cpu.epilogue import Output
from convolt.backends.cpu.floats import as_f32
from convolt.backends.cpu.launch import CpuLaunch, Run, launch, selectors
from convolt.backends.cpu.threads import for_each
from convolt.graph.definitions.pixels import LUMA, WHITE, FromPixels, ToPixels
from convolt.graph.step import Step

_BAND_PIXELS = 2**16  # few enough to stay in the cache between passes


@selectors.register(FromPixels)
def select_from_pixels(step: Step[FromPixels]) -> list[CpuLaunch]:
    white = np.float32(WHITE[step.inputs[0].dtype])

    def bind(pixels: NDArray[Any], output: Output) -> Run:
        def run() -> None:
            np.divide(pixels, white, out=output.array)

        return run

    return [launch("from_pixels", step, step.inputs, bind)]


@selectors.register(ToPixels)
def select_to_pixels(step: Step[ToPixels]) -> list[CpuLaunch]:
    return [launch("to_pixels", step, step.inputs, partial(_bind_to_pixels, step.op))]


def _bind_to_pixels(op: ToPixels, *operands: Any) -> Run:
    *sources, output = operands
    pixels = output.array
    rows = max(_BAND_PIXELS // pixels.shape[1], 1)

    def convert(band: slice) -> None:
        colour, *alpha = (as_f32(source[:, band], "planes").clip(0, 1) for source in sources)
        if op.is_grey:
            colour = np.tensordot(np.array([LUMA], np.float32), colour, 1).clip(0, 1)
        for channel, plane in enumerate(plane for planes in (colour, *alpha) for plane in planes):
            if pixels.dtype.kind == "u":
                plane *= WHITE[op.dtype]
                plane += 0.5
            pixels[band, :, channel] = plane

    return partial(for_each, convert, [slice(top, top + rows) for top in range(0, len(pixels), rows)])
