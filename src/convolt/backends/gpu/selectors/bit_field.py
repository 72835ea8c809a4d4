"""Selects the launches of `BitField`."""

from __future__ import annotations

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.copy import copy_launches
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.step import Step
from convolt.graph.view import View


@selectors.register(BitField)
def select_bit_field(step: Step[BitField], target: KernelTarget) -> list[GpuLaunch]:
    """The kernel takes dense tensors, so any other goes through a copy."""
    (x,), op = step.inputs, step.op
    read, written = (v if v.is_dense else View.fresh(v.dtype, v.shape) for v in (x, step.output))
    field = {"start": op.start, "width": op.width, "isSigned": int(op.signed)}
    arguments = {"input": read, "output": written, "threads": x.size, **field}
    return [
        *([] if read is x else copy_launches(target, x, read)),
        launch_threads(target.kernel("bit_field"), x.size, {}, arguments, written),
        *([] if written is step.output else copy_launches(target, written, step.output)),
    ]
