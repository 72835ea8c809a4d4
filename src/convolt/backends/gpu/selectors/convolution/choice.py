"""Selects, of all the ways to run a `Conv`, the one that the cost model expects to be quickest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, round_up, selectors
from convolt.backends.gpu.selectors import cost
from convolt.backends.gpu.selectors.choosing import Candidate, Choice, choose, form
from convolt.backends.gpu.selectors.convolution.families import FAMILIES, direct, is_tiny
from convolt.backends.gpu.selectors.convolution.problem import ConvProblem
from convolt.backends.gpu.selectors.convolution.winograd import winograd
from convolt.backends.gpu.selectors.elementwise import map_launch, map_launches
from convolt.backends.gpu.selectors.matmul import select_matmul
from convolt.backends.gpu.selectors.operands import OCTET, has_aligned_octets
from convolt.backends.gpu.selectors.registers import fits_registers
from convolt.formats.dtypes import F16, F32
from convolt.graph.definitions.convolution import Conv
from convolt.graph.definitions.matrix import MatMul
from convolt.graph.step import Step
from convolt.graph.view import View, dense_strides

_CHANNELS_LAST = (0, 2, 3, 4, 1)
_DEPTH_OR_COLUMNS = 0b101  # among a problem's padded axes
_TERMS = (4, 16)  # that a long sum may be split into
_MATRIX_CHANNELS = 64  # with so many, no other kernel comes near the matrix units, and weighing it takes time
_LEAST_TERM = 192  # products
_SUMS_TO_FILL_A_CORE = 2 * 128 * 128


@selectors.register(Conv)
def select_conv(step: Step[Conv], target: KernelTarget) -> list[GpuLaunch]:
    if product := _as_product(step):
        with suppress(Refusal):
            return list(select_matmul(product, target))
    return convolve(ConvProblem.of(step), target)


def _as_product(step: Step[Conv]) -> Step[MatMul] | None:
    """Recasts a convolution of single pixels, as in a squeeze-and-excite layer, as a matrix product.

    Its kernels share a sum among threads, where a convolution's give a thread a whole pixel.
    """
    views = (*step.inputs, step.output)
    is_one_pixel = all(math.prod(view.shape[2:]) == 1 for view in views) and not any(
        map(any, step.op.padding)
    )
    if not is_one_pixel or step.op.groups > 1 or step.inputs[0].shape[1] < OCTET:
        return None

    def matrix(view: View) -> View:
        return replace(view, shape=view.shape[:2], strides=view.strides[:2])

    x, weight, output = map(matrix, views)
    return Step(MatMul(), (x, weight), output, tuple(stage.mapped(matrix) for stage in step.epilogue))


def convolve(problem: ConvProblem, target: KernelTarget) -> list[GpuLaunch]:
    found = list(candidates(problem, target))
    if not found:
        raise target.refusal(*FAMILIES)
    return choose(Choice(_layer(problem, target), problem.products, problem.output, found), target)


def candidates(problem: ConvProblem, target: KernelTarget) -> Iterator[Candidate]:
    if is_tiny(problem) and (shared := target.usable("conv_direct")):
        yield direct(problem, shared[0], target)._replace(name="unspecialised")
        return
    forms = functools.cache(lambda narrow: _forms(problem, target, narrow))
    is_wide = min(problem.inputs, problem.outputs) >= _MATRIX_CHANNELS
    # Where a kernel may turn out to spill, the others must stay as a way out.
    is_for_matrices = is_wide and target.usable("conv_gemm") and not target.capabilities.reports_spills
    for family, propose in FAMILIES.items():
        for kernel in target.usable(family):
            if is_for_matrices and not kernel.matrix_size:
                continue
            fits = fits_registers(kernel, target.capabilities)
            for each in forms(bool(kernel.matrix_size)):
                if candidate := propose(each.problem, kernel, target):
                    yield each.around(candidate, kernel.name)._replace(fits=fits)
            if family == "conv_tiled" and (candidate := winograd(problem, kernel, target)):
                yield candidate._replace(name=f"{kernel.name} by Winograd", fits=fits)


class _Form(NamedTuple):
    """The problem as a kernel gets it, and the work that this takes before and after."""

    problem: ConvProblem
    suffix: str = ""
    cycles: float = 0
    before: Callable[[], list[GpuLaunch]] = list
    after: Callable[[], list[GpuLaunch]] = list

    def around(self, inner: Candidate, name: str) -> Candidate:
        def launches() -> list[GpuLaunch]:
            return self.before() + inner.launches() + self.after()

        return Candidate(self.cycles + inner.cycles, launches, name + self.suffix)


def _forms(problem: ConvProblem, target: KernelTarget, narrow: bool) -> list[_Form]:
    wholes = [_Form(problem)]
    if by_rows := _with_filter_rows_as_channels(problem):
        wholes.append(_Form(by_rows, " by filter rows"))
    if not target.usable("map"):
        return wholes
    if copy := _converted_input(problem, narrow):
        x = problem.input
        cycles = cost.converting(target.capabilities, x.size * (x.dtype.block_bytes + copy.dtype.block_bytes))
        copying = functools.partial(map_launches, target, x, copy)
        wholes.append(_Form(replace(problem, input=copy), " on a copy", cycles, copying))
    splits = [
        _split(whole, terms, target)
        for terms in _TERMS
        if _splits(problem, terms, target)
        for whole in wholes
    ]
    return wholes + splits


def _with_filter_rows_as_channels(problem: ConvProblem) -> ConvProblem | None:
    """Recasts a convolution of few channels, as of a picture's patches, so that its octets are fuller.

    The columns under the filter become the channels, and the channels become the depth. Padding at the
    sides would then lie among the channels, so there must be none.
    """
    x, weight, wide = problem.input, problem.weight, problem.taps[2]
    is_flat = problem.groups == x.shape[2] == problem.taps[0] == problem.output.shape[2] == 1
    is_inside = not (problem.padded_axes & _DEPTH_OR_COLUMNS or problem.padding[2])
    is_fuller = problem.inputs * round_up(wide, OCTET) < round_up(problem.inputs, OCTET) * wide
    if not (is_flat and is_inside and is_fuller):
        return None
    (batch, channels, _, rows, _), (per_image, per_channel, _, per_row, per_column) = x.shape, x.strides
    (_, row_stride, stride), (_, row_dilation, dilation) = problem.stride, problem.dilation
    windows = replace(
        x,
        shape=(batch, wide, channels, rows, problem.output.shape[4]),
        strides=(per_image, per_column * dilation, per_channel, per_row, per_column * stride),
    )
    filters = weight.permuted((0, 1, 5, 2, 4, 3))
    return replace(
        problem, input=windows, weight=filters, stride=(1, row_stride, 1), dilation=(1, row_dilation, 1)
    )


def _splits(problem: ConvProblem, terms: int, target: KernelTarget) -> bool:
    """Says whether to split a problem's sums, as they are long and too few to keep every core busy."""
    is_long = problem.inputs * math.prod(problem.taps) >= terms * _LEAST_TERM
    is_few = terms * problem.output.size <= _SUMS_TO_FILL_A_CORE * target.capabilities.cores
    return problem.groups == 1 and problem.inputs % (terms * OCTET) == 0 and is_long and is_few


def _split(whole: _Form, terms: int, target: KernelTarget) -> _Form:
    """Recasts a problem as a grouped convolution, whose groups each sum some input channels in f32."""
    problem = whole.problem
    weight, output, share = problem.weight, problem.output, problem.inputs // terms
    shares = replace(
        weight,
        shape=(terms, problem.outputs, share, *problem.taps),
        strides=(share * weight.strides[2], *weight.strides[1:]),
    )
    shape = (output.shape[0], terms * problem.outputs, *output.shape[2:])
    sums = View.fresh(F32, shape, dense_strides(shape, _CHANNELS_LAST))
    return _Form(
        replace(problem, weight=shares, output=sums, epilogue=()),
        f"{whole.suffix} in {terms} terms",
        whole.cycles + cost.converting(target.capabilities, sums.storage.nbytes),
        whole.before,
        lambda: [map_launch(target, sums, output, problem.epilogue)],
    )


def _layer(problem: ConvProblem, target: KernelTarget) -> str:
    taps, stride, dilation = (
        "x".join(map(str, each)) for each in (problem.taps, problem.stride, problem.dilation)
    )
    return (
        f"conv at {target.precision}, {problem.groups} groups of {problem.inputs} {form(problem.input, 1)} "
        f"to {problem.outputs} {form(problem.output, 1)}, taps {taps}, stride {stride}, dilation {dilation}"
    )


def _converted_input(problem: ConvProblem, narrow: bool) -> View | None:
    """Returns a view for a copy of the input that would load faster, or None if there is no such copy.

    The copy costs a launch, which pays when the input is read many times.
    """
    x = problem.input
    dtype = F16 if narrow or x.dtype == F16 else F32
    is_best = has_aligned_octets(x, groups=problem.groups) and x.dtype == dtype
    if is_best or problem.inputs % OCTET or not x.size:
        return None
    return View.fresh(dtype, x.shape, dense_strides(x.shape, _CHANNELS_LAST))
