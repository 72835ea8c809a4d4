"""Selects the launches of `Exact`."""

from __future__ import annotations

from dataclasses import replace

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.elementwise import arranged
from convolt.backends.gpu.selectors.operands import format_of, operand, sweep
from convolt.formats.dtypes import F32, I32
from convolt.graph.definitions.exact import FUNCTIONS, Exact
from convolt.graph.step import Step


@selectors.register(Exact)
def select_exact(step: Step[Exact], target: KernelTarget) -> list[GpuLaunch]:
    function = {"FUNCTION": FUNCTIONS.index(step.op.function), "ARE_INTEGERS": step.inputs[0].dtype == I32}
    views = (view.broadcast(step.output.shape) for view in (step.output, *step.inputs))
    launches = []
    for output, *inputs in arranged([replace(v, dtype=F32) if v.dtype == I32 else v for v in views]):
        named = dict(zip(("first", "second", "third"), [*inputs, inputs[0], inputs[0]], strict=False))
        named["output"], order = output, sweep(output, inputs[0])
        constants = function | {f"{name.upper()}_FORMAT": format_of(view) for name, view in named.items()}
        arguments = {name: operand(view) for name, view in named.items()} | {"sweep": order}
        launches.append(
            launch_threads(target.kernel("exact"), order["threads"], constants, arguments, output)
        )
    return launches
