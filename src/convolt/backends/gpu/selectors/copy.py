"""Selects the launches of a `Copy`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget, ceil_div, launch_threads, selectors
from convolt.backends.gpu.selectors.elementwise import map_launches
from convolt.backends.gpu.selectors.operands import divisor, extent, operand, result, sweep, with_views
from convolt.backends.gpu.selectors.rows import ENCODED, as_channels, in_units, pieces, row_format, rows
from convolt.formats.dtypes import F32
from convolt.graph.definitions.elementwise import Copy
from convolt.graph.node import Stage
from convolt.graph.step import Step
from convolt.graph.view import View, merge_axes

_CHUNK_BYTES = 16


@selectors.register(Copy)
def select_copy(step: Step[Copy], target: KernelTarget) -> list[GpuLaunch]:
    return copy_launches(target, step.inputs[0], step.output, step.epilogue)


def copy_launches(
    target: KernelTarget, source: View, output: View, epilogue: Sequence[Stage[View]] = ()
) -> list[GpuLaunch]:
    """Returns the launches for `output = epilogue(source)`, on views of one shape and any types."""
    if not output.dtype.is_blocked:
        convert = _decode if source.dtype.is_blocked else map_launches
        return list(convert(target, source, output, epilogue))
    if source.dtype == output.dtype and not epilogue:
        return list(_copy_bytes(target, source, output))
    if output.dtype.name not in ENCODED:
        raise Refusal(f"there is no GPU quantiser for {output.dtype}")
    if source.dtype.is_blocked or epilogue:
        floats = View.fresh(F32, output.shape)
        return [*copy_launches(target, source, floats, epilogue), *_quantise(target, floats, output)]
    return list(_quantise(target, source, output))


def _decode(
    target: KernelTarget, source: View, output: View, epilogue: Sequence[Stage[View]]
) -> Iterator[GpuLaunch]:
    operands = [stage.tensor for stage in epilogue if stage.tensor is not None]
    for piece in _row_pieces(output, source, *operands):
        written, read, *others = map(as_channels, piece)
        finish, order = result(written, with_views(epilogue, others)), sweep(written, read)
        arguments = {"sweep": order, "table": rows(piece[1]), "result": finish.fields}
        constants = finish.constants | {"INPUT_FORMAT": row_format(piece[1])}
        yield launch_threads(target.kernel("read_rows"), order["threads"], constants, arguments, written)


def _quantise(target: KernelTarget, source: View, output: View) -> Iterator[GpuLaunch]:
    for written, read in _row_pieces(output, source):
        blocks, order = rows(written), sweep(as_channels(written))
        arguments = {"sweep": order, "input": operand(as_channels(read)), "output": blocks}
        constants = {"INPUT_FORMAT": row_format(read), "BLOCK_FORMAT": row_format(written)}
        window = blocks["operand"]["address"]
        yield launch_threads(target.kernel("quantise"), order["threads"], constants, arguments, window)


def _copy_bytes(target: KernelTarget, source: View, output: View) -> Iterator[GpuLaunch]:
    for written, read in _row_pieces(output, source):
        *runs, length = written.shape
        blocks, nbytes = rows(written), written.dtype.nbytes(length)
        # A run starts some multiple of this many bytes into a chunk.
        unit = math.gcd(
            _CHUNK_BYTES, written.byte_offset, *(in_units(written, s) for s in written.strides[:-1])
        )
        chunks = ceil_div(nbytes + _CHUNK_BYTES - unit, _CHUNK_BYTES)
        threads = math.prod(runs) * chunks
        arguments = {
            "input": rows(read),
            "output": blocks,
            "chunks": divisor(chunks),
            "runs": extent(*runs[1:]),
            "bytes": nbytes,
            "threads": threads,
        }
        yield launch_threads(
            target.kernel("copy_bytes"), threads, {}, arguments, blocks["operand"]["address"]
        )


def _row_pieces(output: View, *sources: View) -> Iterator[list[View]]:
    """Cuts matching views into the pieces that one launch can take.

    Blocks lie along the last axis, so it stays last. The others go in the output's order.
    """
    last = len(output.shape) - 1
    order = [*(axis for axis in output.axis_order if axis != last), last]
    return pieces(merge_axes([view.permuted(order) for view in (output, *sources)]))
