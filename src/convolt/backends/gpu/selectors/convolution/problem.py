"""Describes a convolution as the kernels see it: three spatial axes, and weights split by group."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from convolt.backends.gpu.selectors.operands import Bound, extent, five_axes, format_of, operand, result
from convolt.graph.definitions.convolution import Conv
from convolt.graph.node import Shape, Stage
from convolt.graph.step import Step
from convolt.graph.view import View

COLUMNS_AS_CHANNELS = (0, 4, 2, 1, 3)


@dataclass(frozen=True)
class ConvProblem:
    input: View  # [N, groups * inputs, D, H, W]
    weight: View  # [groups, outputs, inputs, KD, KH, KW]
    output: View  # [N, groups * outputs, D, H, W]
    epilogue: tuple[Stage[View], ...]
    stride: Shape
    dilation: Shape
    padding: Shape  # before the input; negative skips some of it

    @staticmethod
    def of(step: Step[Conv]) -> ConvProblem:
        op, (x, weight) = step.op, step.inputs
        missing = 3 - len(op.stride)
        return ConvProblem(
            five_axes(x),
            split_groups(five_axes(weight), op.groups),
            five_axes(step.output),
            tuple(stage.mapped(five_axes) for stage in step.epilogue),
            (1,) * missing + op.stride,
            (1,) * missing + op.dilation,
            (0,) * missing + tuple(before for before, _ in op.padding),
        )

    @functools.cached_property
    def groups(self) -> int:
        return self.weight.shape[0]

    @functools.cached_property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @functools.cached_property
    def inputs(self) -> int:
        return self.weight.shape[2]

    @functools.cached_property
    def taps(self) -> Shape:
        return self.weight.shape[3:]

    @functools.cached_property
    def pixels(self) -> int:
        return self.output.size // self.output.shape[1]

    @functools.cached_property
    def products(self) -> int:
        return self.output.size * self.inputs * math.prod(self.taps)

    @functools.cached_property
    def padded_axes(self) -> int:
        """A mask with a bit for each axis on which some tap falls outside the input."""
        bits = 0
        for axis, (size, count) in enumerate(zip(self.input.shape[2:], self.output.shape[2:], strict=True)):
            last = (
                (count - 1) * self.stride[axis]
                + (self.taps[axis] - 1) * self.dilation[axis]
                - self.padding[axis]
            )
            bits |= (self.padding[axis] > 0 or last >= size) << axis
        return bits

    def filter_constants(self) -> dict[str, int]:
        triples = {
            "TAPS": self.taps,
            "STRIDE": self.stride,
            "DILATION": self.dilation,
            "PADDING": self.padding,
        }
        return {
            "INPUTS": self.inputs,
            "OUTPUTS": self.outputs,
            "GROUPS": self.groups,
            "PADDED_AXES": self.padded_axes,
            **{
                f"{name}_{axis}": triple[at]
                for name, triple in triples.items()
                for at, axis in enumerate("DHW")
            },
        }

    def filter_fields(self) -> dict[str, Any]:
        """Returns the geometry of `filter_constants` as the fields of the kernels' struct `Filter`."""
        return {
            "taps": (*self.taps, self.groups),
            "stride": (*self.stride, self.inputs),
            "dilation": (*self.dilation, self.outputs),
            "padding": (*self.padding, self.padded_axes),
        }

    def permuted_result(self, axes: Shape) -> Bound:
        """Returns the struct `Result` for a kernel whose octets lie along another axis than the channels."""
        stages = [stage.mapped(lambda view: view.permuted(axes)) for stage in self.epilogue]
        return result(self.output.permuted(axes), stages)

    def bind(self, packed: View, workgroups: int, grid: Shape | None = None) -> Bound:
        """Returns the fields of the struct `Convolution`, and the constants for its operands' formats."""
        finish = result(self.output, self.epilogue, self.groups)
        fields = {
            "input": operand(self.input),
            "result": finish.fields,
            "grid": extent(*(grid or self.output.shape[2:])),
            "inputSize": (self.input.shape[0], *self.input.shape[2:]),
            "outputSize": (self.output.shape[0], *self.output.shape[2:]),
            "weights": packed,
            "pixels": self.pixels,
            "workgroups": workgroups,
        }
        return Bound(fields, finish.constants | {"INPUT_FORMAT": format_of(self.input, self.groups)})


def split_groups(weight: View, groups: int) -> View:
    each, stride = weight.shape[0] // groups, weight.strides[0]
    return replace(weight, shape=(groups, each, *weight.shape[1:]), strides=(each * stride, *weight.strides))
