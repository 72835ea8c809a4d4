"""Selects the launches of copies, casts and elementwise chains over the types without blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads
from convolt.backends.gpu.selectors.operands import (
    OCTET,
    format_of,
    has_aligned_octets,
    nearest_f32,
    operand,
    result,
    sweep,
    with_views,
)
from convolt.formats.dtypes import BF16, F32
from convolt.graph.node import Stage
from convolt.graph.view import View, merge_axes

_AXES = 5
_MAX_LAUNCHES = 256


def map_launches(
    target: KernelTarget, source: View, output: View, epilogue: Sequence[Stage[View]] = ()
) -> list[GpuLaunch]:
    """Returns the launches for `output = epilogue(source)`, on views of one shape and any rank."""
    if source.dtype == output.dtype and not epilogue:
        verbatim = (
            F32 if source.dtype.block_bytes == 4 else BF16
        )  # these two load and store without arithmetic
        source, output = replace(source, dtype=verbatim), replace(output, dtype=verbatim)
    operands = [stage.tensor for stage in epilogue if stage.tensor is not None]
    return [
        map_launch(target, read, written, with_views(epilogue, others))
        for written, read, *others in arranged([output, source, *operands])
    ]


def arranged(views: Sequence[View]) -> Iterator[list[View]]:
    """Cuts a result and its operands, of one shape, into the pieces of five axes that a launch takes."""
    merged = merge_axes([view.permuted(views[0].axis_order) for view in views])
    for count, piece in enumerate(_pieces(merged), 1):
        if count > _MAX_LAUNCHES:
            raise Refusal(f"a copy over {len(merged[0].shape)} unmergeable axes would take too many launches")
        yield _with_channel_axis(piece)


def map_launch(
    target: KernelTarget, source: View, output: View, epilogue: Sequence[Stage[View]]
) -> GpuLaunch:
    """Returns one launch for `output = epilogue(source)`, on views of five axes.

    If the source has several times the output's channels, those runs of channels are added up.
    """
    terms = source.shape[1] // max(output.shape[1], 1) or 1
    finish, order = result(output, epilogue), sweep(output, source)
    arguments = {"sweep": order, "input": operand(source), "result": finish.fields}
    constants = finish.constants | {"INPUT_FORMAT": format_of(source, terms), "MORE_TERMS": terms - 1}
    return launch_threads(target.kernel("map"), order["threads"], constants, arguments, output)


def filled(value: float, like: View) -> View:
    """Returns a constant in the shape of `like`, with one value throughout."""
    return View.constant(np.array([nearest_f32(value)], np.float32), F32).broadcast(like.shape)


def _pieces(views: list[View]) -> Iterator[list[View]]:
    """Cuts off what one launch cannot do well: axes past the fifth, and the ragged end of a long run."""
    shape = views[0].shape
    if len(shape) > _AXES:
        shortest = shape.index(min(shape))
        for index in range(shape[shortest]):
            yield from _pieces(merge_axes([view.sliced(shortest, index, 1) for view in views]))
    elif len(shape) == 1 and shape[0] > 1024 and (tail := shape[0] % OCTET):
        yield [view.sliced(0, 0, shape[0] - tail) for view in views]
        yield [view.sliced(0, shape[0] - tail, tail) for view in views]
    else:
        yield views


def _with_channel_axis(views: list[View]) -> list[View]:
    """Chooses the axis that octets lie along, and the one that neighbouring threads go along."""
    output, source = views[:2]
    axes = list(range(len(output.shape)))
    last, source_last = axes[-1], min(axes, key=lambda axis: abs(source.strides[axis]) or float("inf"))
    if has_aligned_octets(output, last) or len(axes) == 1:
        channel, column = last, source_last
    elif source_last != last and output.shape[source_last] >= OCTET // 2:
        channel, column = source_last, last
    else:
        channel, column = max(axes[:-1], key=lambda axis: min(output.shape[axis], 8 * OCTET)), last
    others = sorted((axis for axis in axes if axis != channel), key=lambda axis: axis == column)
    padded = (view.permuted([channel, *others]).unsqueezed(1, _AXES - len(axes)) for view in views)
    return [view.permuted((1, 0, 2, 3, 4)) for view in padded]
