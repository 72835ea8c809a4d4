"""The `MixPairs` op."""

from __future__ import annotations

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.operands import format_of, operand, result, sweep
from convolt.backends.gpu.selectors.rows import as_channels, merge_positions, pieces
from convolt.graph.definitions.elementwise import MixPairs
from convolt.graph.step import Step


@selectors.register(MixPairs)
def select_mix_pairs(step: Step[MixPairs], target: KernelTarget) -> list[GpuLaunch]:
    launches = []
    views = [view.broadcast(step.output.shape) for view in (step.output, *step.inputs)]
    for piece in pieces(merge_positions(views)):
        output, *inputs = map(as_channels, piece)
        named = dict(zip(("input", "first", "second"), inputs, strict=True))
        finish, order = result(output), sweep(output, inputs[0])
        constants = finish.constants | {
            f"{name.upper()}_FORMAT": format_of(view) for name, view in named.items()
        }
        arguments = {name: operand(view) for name, view in named.items()} | {
            "sweep": order,
            "result": finish.fields,
        }
        launches.append(
            launch_threads(target.kernel("mix_pairs"), order["threads"], constants, arguments, output)
        )
    return launches
