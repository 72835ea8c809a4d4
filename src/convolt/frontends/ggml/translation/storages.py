"""What the program's tensors hold as the nodes run in order, through views, in-place ops and caches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convolt import ops
from convolt.formats.dtypes import DType
from convolt.frontends.ggml.description import GgmlTensor
from convolt.frontends.ggml.translation.declining import Untranslatable, decline_unless
from convolt.frontends.ggml.translation.regions import Region, Window, region_of
from convolt.frontends.ggml.translation.runs import as_box, axes_of
from convolt.frontends.ggml.translation.strided import Strided
from convolt.graph.definitions.leaves import Input
from convolt.graph.node import Node, Shape
from convolt.graph.tensor import Tensor

# Gives the constant for a tensor of this index, shape and type, or None if it is no constant.
Constants = Callable[[int, Shape, DType], Node | None]

_SMALL_SHARE = 4  # a view this many times smaller than its owner is uploaded alone


class Write(NamedTuple):
    position: int  # of the node that wrote
    region: Region
    value: Strided


class Storages:
    """A storage goes by the index of its owner. What no node here wrote comes from the program's memory."""

    def __init__(self, tensors: Sequence[GgmlTensor], constants: Constants) -> None:
        self._tensors = tensors
        self._constants = constants
        self._writes: dict[int, list[Write]] = defaultdict(list)  # the oldest first
        self.inputs: dict[Window, Node] = {}

    def read(self, index: int) -> Strided:
        owner, region = self._locate(index)
        writes = self._writes.get(owner, [])
        if not writes or writes[-1].region != region:
            writes = [write for write in writes if write.region.may_overlap(region)]
        if not writes:
            return self._unwritten(owner, region)
        if writes[-1].region.covers(region):
            return _part_of(writes[-1].value, writes[-1].region, region)

        whole = region_of(self._tensors[owner])
        decline_unless(whole.is_packed, "it reads a partly written tensor that has gaps")
        contents = writes.pop(0).value if writes[0].region == whole else self._unwritten(owner, whole)
        contents = contents.permuted(whole.axis_order)
        for write in writes:
            contents = overwritten(contents, write.region, write.value)
        return contents.window(region.shape, region.strides, region.offset)

    def write(self, index: int, value: Strided, position: int) -> None:
        owner, region = self._locate(index)
        kept = [write for write in self._writes[owner] if not region.covers(write.region)]
        self._writes[owner] = [*kept, Write(position, region, value)]

    def written_at(self, index: int) -> int:
        """The position of the last node that wrote to this tensor's storage, or -1."""
        writes = self._writes.get(owner_of(self._tensors, index))
        return writes[-1].position if writes else -1

    def writes(self) -> Iterator[tuple[int, Write]]:
        """Each write that no later one has covered, with its owner."""
        return ((owner, write) for owner, writes in self._writes.items() for write in writes)

    def _locate(self, index: int) -> tuple[int, Region]:
        owner, region = owner_of(self._tensors, index), region_of(self._tensors[index])
        if owner != index:
            whole = region_of(self._tensors[owner])
            decline_unless(whole.dtype is region.dtype, "a view has another type than its owner")
            decline_unless(region.end <= whole.end, "a view reaches past the end of its owner")
        return owner, region

    def _unwritten(self, owner: int, region: Region) -> Strided:
        whole = region_of(self._tensors[owner])
        if whole.is_packed:
            dense = whole.in_memory_order()
            node = self._constants(owner, dense.shape, dense.dtype)
            if node is None and region.size * _SMALL_SHARE >= whole.size:
                node = self._input(Window(owner, dense))
            if node is not None:
                return Strided(node, axes_of(region.shape, region.strides), region.offset)
        return Strided.of(Tensor(self._input(Window(owner, region))))

    def _input(self, window: Window) -> Node:
        return self.inputs.setdefault(window, Node(Input(), (), window.region.shape, window.region.dtype))


def owner_of(tensors: Sequence[GgmlTensor], index: int) -> int:
    owner = tensors[index].owner
    return index if owner is None else owner


def overwritten(contents: Strided, region: Region, value: Strided) -> Strided:
    """`contents`, with `value` in the place that `region` would have if they were dense."""
    ordered = region.in_memory_order()
    shape, strides = ((region.size,), (1,)) if region.is_packed else (ordered.shape, ordered.strides)
    old = contents.tensor().reshape(-1)
    boxed = as_box(old.shape, axes_of(shape, strides), region.offset)
    if boxed is None:
        raise Untranslatable("a write into a view is not a box of its owner")
    box, (starts, located) = boxed
    lengths = [1] * len(box)
    for length, axis, step in (move for moves in located for move in moves):
        decline_unless(step == 1, "a write into a view skips elements of a row")
        lengths[axis] = length
    new = value.permuted(region.axis_order).reshaped(tuple(lengths)).tensor()
    return Strided.of(_spliced(old.reshape(box), new, starts)).reshaped(contents.shape)


def _spliced(old: Tensor, new: Tensor, starts: Sequence[int], axis: int = 0) -> Tensor:
    if axis == old.ndim:
        return new
    start, stop = starts[axis], starts[axis] + new.shape[axis]
    cuts = slice(start), slice(start, stop), slice(stop, None)
    before, inside, after = (old[(slice(None),) * axis + (cut,)] for cut in cuts)
    parts = before, _spliced(inside, new, starts, axis + 1), after
    return ops.cat([part for part in parts if part.shape[axis]], axis)


def _part_of(value: Strided, written: Region, wanted: Region) -> Strided:
    if written == wanted:
        return value
    dense = value.permuted(written.axis_order)
    return dense.window(wanted.shape, wanted.strides, wanted.offset - written.offset)
