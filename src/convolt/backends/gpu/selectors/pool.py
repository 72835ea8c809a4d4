"""Selects the launches of a `Pool`."""

from __future__ import annotations

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.operands import five_axes, format_of, operand, result, sweep
from convolt.graph.definitions.spatial import Pool
from convolt.graph.step import Step


@selectors.register(Pool)
def select_pool(step: Step[Pool], target: KernelTarget) -> list[GpuLaunch]:
    op, source, output = step.op, five_axes(step.inputs[0]), five_axes(step.output)
    finish, order = result(output), sweep(output, source)
    arguments = {
        "sweep": order,
        "input": operand(source),
        "result": finish.fields,
        "inputSize": source.shape[3:],
        "window": op.kernel,
        "stride": op.stride,
        "padding": op.padding,
        "dilation": op.dilation,
        "countedPadding": op.padding if op.count_padding else (0, 0),
    }
    constants = finish.constants | {"INPUT_FORMAT": format_of(source), "IS_MAX": op.kind == "max"}
    return [launch_threads(target.kernel("pool"), order["threads"], constants, arguments, output)]
