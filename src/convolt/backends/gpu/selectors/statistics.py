"""Selects the launches of `RowNorm`, `GroupNorm` and `Mean`."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, round_up, selectors
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.operands import (
    GATHER,
    OCTET,
    SPLAT,
    VECTOR,
    divisor,
    extent,
    format_of,
    has_aligned_octets,
    nearest_f32,
    operand,
    result,
    type_code,
    with_views,
)
from convolt.backends.gpu.selectors.rows import as_channels, merge_positions, pieces
from convolt.backends.gpu.selectors.softmax import row_lanes
from convolt.formats.dtypes import F32
from convolt.graph.definitions.statistics import GroupNorm, Mean, RowNorm
from convolt.graph.node import MAX_STAGES, Shape, Stage
from convolt.graph.step import Step
from convolt.graph.view import View, merge_axes

_KEPT_AXES = 4  # with the channels
_REDUCED_AXES = 4
_NEAR_OCTETS = 8  # read side by side: a cache line of f16
_VALUES_A_THREAD = 8  # enough work to make up for joining the threads' moments
_BUSY_THREADS = 768  # on each core
_PARTIAL_PLANES = 3
_SECTOR_OCTETS = 2  # the fewest of f16 that memory gives at once
_VALUES_A_LAUNCH = 64  # a thread reads so many in the time that a second launch would take


@selectors.register(RowNorm)
def select_row_norm(step: Step[RowNorm], target: KernelTarget) -> list[GpuLaunch]:
    kernel, launches = target.kernel("row_norm"), []
    for piece in pieces(merge_positions([step.output, step.inputs[0], *step.epilogue_operands])):
        output, source, *operands = map(as_channels, piece)
        finish = result(output, with_views(step.epilogue, operands))
        rows, lanes = output.size // output.shape[1], row_lanes(target, kernel, source)
        constants = finish.constants | {"INPUT_FORMAT": format_of(source), "CENTRED": step.op.centred}
        arguments = {
            "input": operand(source),
            "result": finish.fields,
            "positions": extent(*output.shape[2:]),
            "lanes": divisor(lanes),
            "rows": rows,
            "length": output.shape[1],
            "eps": nearest_f32(step.op.eps),
        }
        launches.append(launch_threads(kernel, rows * lanes, constants, arguments, output))
    return launches


@selectors.register(GroupNorm)
def select_group_norm(step: Step[GroupNorm], target: KernelTarget) -> list[GpuLaunch]:
    """Measures each channel's moments in chunks, joins them for each group, and then normalises."""
    (x,), output, groups = step.inputs, step.output, step.op.groups
    batch, channels, *image = x.shape
    first = _Reduction(x.unsqueezed(0), kept=2, channel_axis=1, has_spreads=True)
    partial, measuring = first.into_partial(target)

    # Every channel of a group gets the same result, from all the chunks of all of the group's channels.
    width = channels // groups
    by_group = _reshaped(partial, (_PARTIAL_PLANES, batch, groups, 1, width, partial.shape[-1]))
    repeated = by_group.broadcast((_PARTIAL_PLANES, batch, groups, width, *by_group.shape[-2:]))
    statistics = View.fresh(F32, (2, batch, groups, width))
    second = _Reduction(repeated, kept=3, channel_axis=2, has_spreads=True)
    joining = second.launch(target, _Writes.MEAN_AND_SCALE, statistics, step.op.eps)

    mean, scale = (
        _reshaped(statistics.sliced(0, plane, 1), (batch, channels, *[1] * len(image))).broadcast(x.shape)
        for plane in range(2)
    )
    stages = (Stage("sub", mean), Stage("mul", scale), *step.epilogue)
    if len(stages) <= MAX_STAGES:
        return [measuring, joining, *map_launches(target, x, output, stages)]
    normalised = View.fresh(F32, x.shape)
    applying = map_launches(target, x, normalised, stages[:2])
    return [measuring, joining, *applying, *map_launches(target, normalised, output, step.epilogue)]


@selectors.register(Mean)
def select_mean(step: Step[Mean], target: KernelTarget) -> list[GpuLaunch]:
    (x,), axes = step.inputs, step.op.axes
    kept = [axis for axis in x.axis_order if axis not in axes]
    outer, output = merge_axes([x.permuted(kept), step.output.permuted(kept)])
    inner = x.permuted(axes)
    source = replace(x, shape=outer.shape + inner.shape, strides=outer.strides + inner.strides)
    reduction = _Reduction(source.unsqueezed(0), len(outer.shape), channel_axis=len(outer.shape) - 1)
    launches = []
    if reduction.chunks(target) > 1 and (narrow := reduction.in_one_launch(target)):
        reduction = narrow
    elif reduction.chunks(target) > 1:
        partial, measuring = reduction.into_partial(target)
        reduction, launches = replace(reduction, source=partial), [measuring]
    return [*launches, reduction.launch(target, _Writes.MEAN, output.unsqueezed(0))]


class _Writes(enum.IntEnum):
    """What a launch of moments.slang writes. The values are those of that kernel."""

    PARTIAL = 0
    MEAN = 1
    MEAN_AND_SCALE = 2


@dataclass(frozen=True)
class _Reduction:
    """A view whose means or variances moments.slang is to take over its last axes."""

    source: View  # [planes, *kept, *reduced]: one plane of values, or those of partial moments
    kept: int
    channel_axis: int  # among the kept axes
    has_spreads: bool = False
    near_octets: int = _NEAR_OCTETS

    @property
    def kept_shape(self) -> Shape:
        return self.source.shape[1 : 1 + self.kept]

    @property
    def reduced(self) -> View:
        inner = self.source.permuted(range(1 + self.kept, len(self.source.shape)))
        (merged,) = merge_axes([inner.permuted(inner.axis_order)])
        return merged

    @property
    def items(self) -> int:
        channels = self.kept_shape[self.channel_axis]
        return math.prod(self.kept_shape) // channels * ceil_div(channels, OCTET)

    def threads(self, target: KernelTarget, values: int) -> tuple[int, int]:
        """Returns the `near` and `lanes` of moments.slang, for items of `values` values each.

        `near` is how many items lie side by side in a workgroup, and `lanes` how many threads share one.
        """
        threads = target.kernel("moments").threads
        side_by_side = self.source.strides[1 + self.channel_axis] == 1
        most = threads // min(_power_of_two(self.items), self.near_octets) if side_by_side else threads
        lanes = min(_power_of_two(ceil_div(values, _VALUES_A_THREAD)), most)
        return threads // lanes if side_by_side else 1, lanes

    def chunks(self, target: KernelTarget) -> int:
        """Returns how many chunks to cut each sum into, so as to fill the device if the sums are long."""
        values = self.reduced.size
        _, lanes = self.threads(target, values)
        filling = _BUSY_THREADS * target.capabilities.cores // (self.items * lanes)
        return max(min(filling, values // (lanes * _VALUES_A_THREAD)), 1)

    def in_one_launch(self, target: KernelTarget) -> _Reduction | None:
        """Gives each sum more threads, if that makes it too short to be worth cutting into chunks."""
        narrow, values = replace(self, near_octets=_SECTOR_OCTETS), self.reduced.size
        return narrow if values <= _VALUES_A_LAUNCH * narrow.threads(target, values)[1] else None

    def into_partial(self, target: KernelTarget) -> tuple[View, GpuLaunch]:
        """Returns a view `[planes, *kept, chunks]` for the chunks' moments, and the launch that writes it."""
        partial = View.fresh(F32, (_PARTIAL_PLANES, *self.kept_shape, self.chunks(target)))
        return partial, self.launch(target, _Writes.PARTIAL, partial)

    def launch(self, target: KernelTarget, writes: _Writes, output: View, eps: float = 0.0) -> GpuLaunch:
        """Makes the launch that writes `output`: `[planes, *kept]`, with an axis of chunks if partial."""
        reduced, channel = self.reduced, 1 + self.channel_axis
        if self.kept > _KEPT_AXES or len(reduced.shape) > _REDUCED_AXES:
            raise Refusal(f"{self.source!r} has too many unmergeable axes to average")
        reduced = reduced.unsqueezed(0, _REDUCED_AXES - len(reduced.shape))
        by_chunk = output if writes is _Writes.PARTIAL else output.unsqueezed(1 + self.kept)
        others = [axis for axis in range(1, 1 + self.kept) if axis != channel]

        def five_axes(view: View) -> View:
            return view.permuted([1 + self.kept, channel, *others]).unsqueezed(2, _KEPT_AXES - self.kept)

        read, written = five_axes(self.source.unsqueezed(1 + self.kept)), five_axes(by_chunk)
        chunks, channels = written.shape[:2]
        chunk_values = ceil_div(reduced.size, chunks)
        near, lanes = self.threads(target, chunk_values)
        access = VECTOR if has_aligned_octets(self.source, channel) else GATHER if read.strides[1] else SPLAT
        constants = {
            "INPUT_FORMAT": type_code(read) | access,
            "READS_PARTIAL": self.source.shape[0] == _PARTIAL_PLANES,
            "WRITES": writes.value,
            "SPREADS": self.has_spreads,
            "SINGLE_AXIS": reduced.size == reduced.shape[-1],
            "OUTPUT_FORMAT": type_code(output) | (VECTOR if has_aligned_octets(output, channel) else GATHER),
        }
        arguments = {
            "input": operand(read) | {"address": self.source},
            "output": operand(written) | {"address": output},
            "kept": extent(*written.shape[2:]),
            "reduced": extent(*reduced.shape[1:]),
            "reducedStrides": reduced.strides,
            "near": divisor(near),
            "lanes": divisor(lanes),
            "octets": divisor(ceil_div(channels, OCTET)),
            "items": self.items * chunks,
            "channels": channels,
            "values": reduced.size,
            "chunkValues": chunk_values,
            "inputPlane": self.source.strides[0],
            "outputPlane": output.strides[0],
            "eps": nearest_f32(eps),
        }
        threads = round_up(self.items * chunks, near) * lanes
        return launch_threads(target.kernel("moments"), threads, constants, arguments, output)


def _reshaped(view: View, shape: Shape) -> View:
    reshaped = view.reshaped(shape)
    assert reshaped is not None
    return reshaped


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
