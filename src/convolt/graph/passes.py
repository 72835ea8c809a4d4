"""Rewrites that leave a graph's meaning as it is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import F32
from convolt.graph.definitions.attention import BASE_2_SCALE, Attention
from convolt.graph.definitions.checks import FLOATS
from convolt.graph.definitions.convolution import Conv, ConvTranspose
from convolt.graph.definitions.elementwise import SWAPPED, Copy
from convolt.graph.definitions.leaves import constant
from convolt.graph.definitions.movement import Permute, Reshape
from convolt.graph.definitions.resize import Resize
from convolt.graph.definitions.spatial import Pad
from convolt.graph.folding import constant_view
from convolt.graph.host_bytes import HostBytes, computed_key
from convolt.graph.narrowing import MODEST_CONSTANT
from convolt.graph.node import MAX_STAGES, Graph, Node, Shape, Stage
from convolt.graph.patterns import join_patterns, share_repeats
from convolt.graph.tensor import Tensor, node_of
from convolt.graph.view import View

_LARGEST_F16 = float(np.finfo(np.float16).max)


def optimise(graph: Graph) -> Graph:
    graph = share_repeats(join_patterns(graph))
    graph = graph.rewritten(lambda node, _: _trim_taps(_fold_padding(node)), of=Conv)
    graph = _fuse_epilogues(graph)
    return graph.rewritten(lambda node, _: _fold_channel_scales(node), of=Conv)


def _fold_padding(node: Node) -> Node:
    """A convolution pads with zeros for free, unevenly too. A reshape of the other axes may lie between."""
    if not isinstance(node.op, Conv):
        return node
    x, weight = node.inputs
    padded, axes = x.inputs[0] if isinstance(x.op, Reshape) else x, len(node.op.stride)
    pad = padded.op
    if not isinstance(pad, Pad) or pad.mode != "constant" or pad.value or padded.shape[-axes:] != x.shape[2:]:
        return node
    if any(map(any, pad.padding[:-axes])):
        return node
    pairs = zip(node.op.padding, pad.padding[-axes:], strict=True)
    padding = tuple((own[0] + added[0], own[1] + added[1]) for own, added in pairs)
    inner = Tensor(padded.inputs[0]).reshape(x.shape[:2] + padded.inputs[0].shape[-axes:])
    return node.changed(op=replace(node.op, padding=padding), inputs=(node_of(inner), weight))


def _trim_taps(node: Node) -> Node:
    """Drops a 3-D kernel's first planes if most meet only padding, as on a causal video's first frame."""
    op = node.op
    if not isinstance(op, Conv) or len(op.stride) < 3 or node.shape[2] > 1:
        return node
    (x, weight), (before, after) = node.inputs, op.padding[0]
    unused = before // op.dilation[0]
    if not weight.shape[2] > unused > weight.shape[2] / 2:
        return node
    padding = ((before - unused * op.dilation[0], after), *op.padding[1:])
    return node.changed(op=replace(op, padding=padding), inputs=(x, node_of(Tensor(weight)[:, :, unused:])))


def _fuse_epilogues(graph: Graph) -> Graph:
    """Moves elementwise work into the node that produces its operand, if nothing else reads that."""
    readers = graph.readers()

    def fuse(node: Node, original: Node) -> Node:
        if node.dtype not in FLOATS:
            return node
        options = []
        for option in _producers(node, original):
            producer, known_as, stages = option
            if readers[known_as] == 1 and _can_extend(producer, node.shape, len(stages)):
                return producer.changed(dtype=node.dtype, epilogue=producer.epilogue + stages)
            options.append(option)
        for moved, known_as, stages in options:
            if stages and isinstance(moved.op, Permute) and readers[known_as] == 1:
                (producer,) = moved.inputs
                # A permutation that stands for other work was fused through before, and so is private.
                is_private = not isinstance(known_as.op, Permute) or readers[known_as.inputs[0]] == 1
                is_same = moved.shape == node.shape and node.dtype == F32
                if is_private and is_same and _can_extend(producer, producer.shape, len(stages)):
                    return _fused_through(moved, moved.op, stages)
        return node

    return graph.rewritten(fuse, of=Copy)


def _producers(node: Node, original: Node) -> Iterator[tuple[Node, Node, tuple[Stage[Node], ...]]]:
    """Yields each operand that the work could start from, as it is and as it was, with the stages for it."""
    yield node.inputs[0], original.inputs[0], node.epilogue
    if node.epilogue and node.epilogue[0].function in SWAPPED:
        first, other = node.epilogue[0], original.epilogue[0].tensor
        if first.tensor is not None and other is not None:
            yield first.tensor, other, (Stage(SWAPPED[first.function], node.inputs[0]), *node.epilogue[1:])


def _fused_through(moved: Node, permute: Permute, stages: Sequence[Stage[Node]]) -> Node:
    """Elementwise work needs no particular order of axes, as after a layer over permuted channels."""
    (producer,), rank = moved.inputs, len(moved.shape)

    def put_back(operand: Node) -> Node:
        full = Tensor(operand).reshape((1,) * (rank - len(operand.shape)) + operand.shape)
        return node_of(full.permute(*map(permute.axes.index, range(rank))))

    epilogue = producer.epilogue + tuple(stage.mapped(put_back) for stage in stages)
    return moved.changed(inputs=(producer.changed(epilogue=epilogue),))


def _can_extend(producer: Node, shape: Shape, stages: int) -> bool:
    converts_non_floats = isinstance(producer.op, Copy) and producer.inputs[0].dtype not in FLOATS
    return (
        producer.op.takes_epilogue
        and not converts_non_floats
        and producer.dtype == F32
        and producer.shape == shape
        and len(producer.epilogue) + stages <= MAX_STAGES
    )


def _fold_channel_scales(node: Node) -> Node:
    """Folds a convolution's leading per-channel scales and shifts, such as a batch norm, into its
    weight and one bias."""
    leading = itertools.takewhile(
        lambda stage: stage.function in ("add", "mul") and stage.tensor, node.epilogue
    )
    if "mul" not in [stage.function for stage in leading]:
        return node
    per_channel = (node.shape[1],) + (1,) * (len(node.shape) - 2)
    functions, vectors = [], []
    for stage in node.epilogue:
        if stage.function not in ("add", "mul") or (vector := _floats(stage.tensor)) is None:
            break
        if vector.shape not in (per_channel, (1, *per_channel)) or _peak(vector) == math.inf:
            break
        functions.append(stage.function)
        vectors.append(vector)
    if "mul" not in functions or (weight := _floats(node.inputs[1])) is None:
        return node

    def scale_and_shift(given: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        scale, shift = np.ones(per_channel), np.zeros(per_channel)
        for function, values in zip(functions, (each.reshape(per_channel) for each in given), strict=True):
            scale, shift = (scale * values, shift * values) if function == "mul" else (scale, shift + values)
        return scale[..., None].astype(np.float32), shift

    scale = _computed(("scale", functions), vectors, per_channel, lambda *given: scale_and_shift(given)[0])
    if not 1 / MODEST_CONSTANT <= _peak_of(scale) <= MODEST_CONSTANT:
        return node  # inside the weights, it would move them and the result out of f16's range unnoticed
    scaled = _computed(
        ("scaled", functions), [weight, *vectors], weight.shape, lambda w, *rest: w * scale_and_shift(rest)[0]
    )
    if not _fits_f16(scaled, _peak(weight) * _peak_of(scale)):
        return node
    bias = _computed(("shift", functions), vectors, per_channel, lambda *given: scale_and_shift(given)[1])
    epilogue = (Stage("add", bias), *node.epilogue[len(functions) :])
    return node.changed(inputs=(node.inputs[0], scaled), epilogue=epilogue)


def fold_attention_scales(graph: Graph) -> Graph:
    """Moves an attention's scale into the epilogue that makes its queries, and leaves it `BASE_2_SCALE`.

    That saves a GPU a multiplication for each score. The attention could not scale f16 queries itself
    without rounding them again.
    """

    def scaled(node: Node, original: Node, factor: float) -> Node | None:
        if graph.readers()[original] > 1:
            return None
        if isinstance(node.op, Reshape | Permute):
            source = scaled(node.inputs[0], original.inputs[0], factor)
            return source and node.changed(inputs=(source,))
        if (node.op.is_contraction or node.epilogue) and _can_extend(node, node.shape, 1):
            return node.changed(epilogue=(*node.epilogue, Stage("mul", factor)))
        return None

    def fold(node: Node, original: Node) -> Node:
        assert isinstance(node.op, Attention)
        (query, key, value, *masks), factor = node.inputs, node.op.scale / BASE_2_SCALE
        stays_in_f16 = 1 / MODEST_CONSTANT <= factor < 1
        if masks or not stays_in_f16 or not (folded := scaled(query, original.inputs[0], factor)):
            return node
        return node.changed(op=Attention(BASE_2_SCALE), inputs=(folded, key, value))

    return graph.rewritten(fold, of=Attention)


def fold_upsampling(graph: Graph) -> Graph:
    """Turns a convolution of repeated pixels into a transposed one of the pixels themselves.

    Taps that fall on copies of one pixel are added up beforehand. After doubling, a 3×3 filter then takes
    4 products for each output and not 9, and the enlarged tensor never exists.
    """
    return graph.rewritten(lambda node, _: _fold_upsampling(node), of=Conv)


def _fold_upsampling(node: Node) -> Node:
    op = node.op
    if not isinstance(op, Conv) or op.groups > 1 or max(op.stride + op.dilation) > 1:
        return node
    enlarged = node.inputs[0]
    if (factors := _repeats(enlarged, len(op.stride))) is None or (weight := _floats(node.inputs[1])) is None:
        return node
    taps = weight.shape[2:]
    if any(before != after or before >= size for (before, after), size in zip(op.padding, taps, strict=True)):
        return node
    if max(factors) == 1 or any(factor > size for factor, size in zip(factors, taps, strict=True)):
        return node  # a launch for each phase would gain nothing
    shape = (*weight.shape[:2], *(size + factor - 1 for size, factor in zip(taps, factors, strict=True)))
    summed = _computed(
        ("summed taps", factors), [weight], shape, lambda values: _summed_taps(values, factors)
    )
    if not _fits_f16(summed, _peak(weight) * math.prod(factors)):
        return node
    padding = tuple(size - 1 - before for size, (before, _) in zip(taps, op.padding, strict=True))
    transposed = ConvTranspose(factors, padding, (0,) * len(taps), op.dilation)
    return node.changed(op=transposed, inputs=(enlarged.inputs[0], node_of(Tensor(summed).transpose(0, 1))))


def _summed_taps(weight: NDArray[Any], factors: Shape) -> NDArray[Any]:
    """Reverses the taps on each axis, and sums every stretch of a factor's length that meets them.

    That is linear, so one matrix product does it, far sooner than sums over such short axes would.
    """
    sums = np.ones((1, 1), np.float32)
    for size, factor in zip(weight.shape[2:], factors, strict=True):
        band = np.tri(size, size + factor - 1, factor - 1) - np.tri(size, size + factor - 1, -1)
        sums = np.kron(sums, band[::-1].astype(np.float32))
    return weight.reshape(-1, len(sums)).astype(np.float32, copy=False) @ sums


def _repeats(node: Node, axes: int) -> Shape | None:
    """How often each element stands along each of the last `axes`, if the node only repeats elements."""
    if not isinstance(node.op, Resize) or len(node.op.axes) > axes:
        return None
    factors = [1] * (axes - len(node.op.axes))
    for resize, size in zip(node.op.axes, node.inputs[0].shape[-len(node.op.axes) :], strict=True):
        factors.append(resize.size // size)
        if not np.array_equal(resize.taps(size).indices, np.arange(size).repeat(factors[-1])[:, None]):
            return None
    return tuple(factors)


def _fits_f16(weight: Node, bound: float) -> bool:
    """Matrix units take weights as f16, so a fold must not make one that is infinite there.

    The weight is computed only if the `bound` on its values leaves that open.
    """
    return not bound > _LARGEST_F16 or _peak_of(weight) <= _LARGEST_F16


def _peak_of(node: Node) -> float:
    return math.inf if (view := _floats(node)) is None else _peak(view)


def _floats(node: Node | None) -> View | None:
    """Finds the node's values, if they are constant and NumPy can compute with them."""
    return constant_view(node) if node is not None and node.dtype.numpy is not None else None


def _data(view: View) -> HostBytes:
    assert view.storage.data is not None
    return view.storage.data


def _peak(view: View) -> float:
    return _data(view).peak(view.dtype)


def _computed(recipe: object, sources: Sequence[View], shape: Shape, compute: Callable[..., Any]) -> Node:
    """An f32 constant that is made from the arrays of others, but only once it is needed."""

    def fetch() -> NDArray[np.float32]:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(compute(*(view.array(_data(view).read()) for view in sources)), np.float32)

    key = computed_key((recipe, [(_data(view).key, view.geometry) for view in sources]))
    return constant(HostBytes(key, F32.nbytes(math.prod(shape)), fetch, is_computed=True), shape, F32)
