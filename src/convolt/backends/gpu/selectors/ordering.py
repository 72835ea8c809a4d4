"""Selects the launches of `ArgExtreme`, `ArgSort` and `ScatterRows`."""

from __future__ import annotations

from dataclasses import replace

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, selectors
from convolt.backends.gpu.selectors.operands import Bound, divisor, five_axes, operand, type_code
from convolt.backends.gpu.selectors.softmax import row_lanes
from convolt.formats.dtypes import F32, I32
from convolt.graph.definitions.ordering import COMBINATIONS, ArgExtreme, ArgSort, ScatterRows
from convolt.graph.step import Step
from convolt.graph.view import View

_LONGEST_PART = 2**16  # for one workgroup. A longer line takes a second launch, over its parts' finds.
_MERGED_RUNS = 16  # in a round. More would save launches, and each thread would search more runs.


@selectors.register(ArgExtreme)
def select_arg_extreme(step: Step[ArgExtreme], target: KernelTarget) -> list[GpuLaunch]:
    kernel, (values,) = target.kernel("arg_extreme"), step.inputs

    def search(order: View | None, output: View, part_length: int) -> GpuLaunch:
        lines = _lines(values, order, step.op.largest, nan_is_first=True)
        lanes = row_lanes(target, kernel, order or values.sliced(1, 0, part_length))
        arguments = {
            "lines": lines.fields,
            "output": operand(written := five_axes(output)),
            "lanes": divisor(lanes),
            "parts": divisor(output.shape[1]),
            "partLength": part_length,
        }
        return launch_threads(kernel, output.size * lanes, lines.constants, arguments, written)

    outer, length, inner = values.shape
    if length <= _LONGEST_PART:
        return [search(None, step.output, length)]
    finds = View.fresh(I32, (outer, ceil_div(length, _LONGEST_PART), inner))
    return [search(None, finds, _LONGEST_PART), search(finds, step.output, finds.shape[1])]


@selectors.register(ArgSort)
def select_arg_sort(step: Step[ArgSort], target: KernelTarget) -> list[GpuLaunch]:
    (values,), descending = step.inputs, step.op.descending
    launches, length, run_length, order = [], values.shape[1], 1, None
    while order is not step.output:
        merged_length = min(run_length * _MERGED_RUNS, length)
        lines = _lines(values, order, descending, nan_is_first=descending)
        order = step.output if merged_length == length else View.fresh(I32, values.shape)
        arguments = {
            "lines": lines.fields,
            "output": operand(written := five_axes(order)),
            "places": divisor(length),
            "runLength": divisor(run_length),
            "mergedLength": divisor(merged_length),
        }
        launches.append(
            launch_threads(target.kernel("merge_runs"), values.size, lines.constants, arguments, written)
        )
        run_length = merged_length
    return launches


@selectors.register(ScatterRows)
def select_scatter_rows(step: Step[ScatterRows], target: KernelTarget) -> list[GpuLaunch]:
    table, places, updates, output = map(_as_bits, (*step.inputs, step.output))
    views = {"table": table, "updates": updates, "output": output}
    constants = {f"{name.upper()}_FORMAT": type_code(view) for name, view in views.items()} | {
        "COMBINATION": COMBINATIONS.index(step.op.combination),
        "ARE_INTEGERS": step.output.dtype == I32,
    }
    arguments = {name: operand(view) for name, view in (views | {"places": places}).items()}
    sizes = {"width": divisor(output.shape[1]), "rows": output.shape[0], "count": places.size}
    return [launch_threads(target.kernel("scatter_rows"), output.size, constants, arguments | sizes, output)]


def _as_bits(view: View) -> View:
    """Gives a view five axes, and calls its integers f32, as which they are loaded and stored unchanged."""
    view = five_axes(view.unsqueezed(1) if len(view.shape) == 1 else view)
    return replace(view, dtype=F32) if view.dtype == I32 else view


def _lines(values: View, order: View | None, descending: bool, nan_is_first: bool) -> Bound:
    """Returns the struct and constants of ranks.slang."""
    outer, _, inner = values.shape
    fields = {
        "values": operand(_as_bits(values)),
        "order": operand(five_axes(order or values)),
        "inner": divisor(inner),
        "count": outer * inner,
        "places": (order or values).shape[1],
    }
    constants = {
        "VALUES_FORMAT": type_code(_as_bits(values)),
        "ARE_INTEGERS": values.dtype == I32,
        "DESCENDING": descending,
        "NAN_IS_FIRST": nan_is_first,
        "REORDERED": order is not None,
    }
    return Bound(fields, constants)
