"""Fits tensors of any rank to five axes, for ops that work along some axes and repeat over the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from convolt.backends.base import Refusal
from convolt.graph.view import View, merge_axes

AXES = 5
_MAX_BOXES = 256


def boxes(output: View, source: View, worked: Sequence[int]) -> list[tuple[View, View]]:
    """Cuts both views into matching parts, with five axes or fewer and the axes `worked` last.

    The other axes, of which there is one at least, are merged where they can be and in the output's order.
    """
    views = output, source
    others = [axis for axis in output.axis_order if axis not in worked]
    merged = merge_axes([view.permuted(others) for view in views])
    shape = merged[0].shape
    surplus = max(len(shape) + len(worked) - AXES, 0)
    cut = sorted(range(len(shape)), key=shape.__getitem__)[:surplus]
    if math.prod(shape[axis] for axis in cut) > _MAX_BOXES:
        raise Refusal(f"{len(shape) + len(worked)} unmergeable axes would take too many launches")

    def part(view: View, outer: View, corner: Sequence[int]) -> View:
        for axis, index in zip(cut, corner, strict=True):
            outer = outer.sliced(axis, index, 1)
        outer, inner = outer.permuted([a for a in range(len(shape)) if a not in cut]), view.permuted(worked)
        return replace(outer, shape=outer.shape + inner.shape, strides=outer.strides + inner.strides)

    return [
        (part(output, merged[0], corner), part(source, merged[1], corner))
        for corner in itertools.product(*(range(shape[axis]) for axis in cut))
    ]


def arranged(view: View, channel: int, positions: Sequence[int]) -> View:
    """Orders a view's axes as batch, channel, depth, row and column, adding those that it lacks."""
    return (
        view.permuted([channel, *positions]).unsqueezed(1, AXES - len(view.shape)).permuted((1, 0, 2, 3, 4))
    )
