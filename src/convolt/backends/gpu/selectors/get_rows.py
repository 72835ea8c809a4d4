"""Selects the launches of a `GetRows`."""

from __future__ import annotations

from dataclasses import replace

from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, launch_threads, selectors
from convolt.backends.gpu.selectors.operands import operand, result, sweep
from convolt.backends.gpu.selectors.rows import (
    as_channels,
    in_units,
    merge_positions,
    pieces,
    row_format,
    rows,
)
from convolt.formats.dtypes import F32, I32
from convolt.graph.definitions.matrix import GetRows
from convolt.graph.step import Step


@selectors.register(GetRows)
def select_get_rows(step: Step[GetRows], target: KernelTarget) -> list[GpuLaunch]:
    (table, indices), output = step.inputs, step.output
    if table.dtype == I32:  # as floats, the bits pass through untouched
        table, output = replace(table, dtype=F32), replace(output, dtype=F32)
    first_row = table.sliced(len(table.shape) - 2, 0, 1).broadcast(output.shape)
    launches = []
    for piece, first, chosen in pieces(
        merge_positions([output, first_row, indices.unsqueezed(len(indices.shape))])
    ):
        written = as_channels(piece)
        finish, order = result(written), sweep(written, as_channels(first))
        arguments = {
            "sweep": order,
            "table": rows(first, reach=table),
            "indices": operand(as_channels(chosen)),
            "result": finish.fields,
            "rowStride": in_units(table, table.strides[-2]),
            "rowCount": table.shape[-2],
        }
        constants = finish.constants | {"INPUT_FORMAT": row_format(table), "INDEXED": 1}
        launches.append(
            launch_threads(target.kernel("read_rows"), order["threads"], constants, arguments, written)
        )
    return launches
