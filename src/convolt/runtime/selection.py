"""Selects each kind of step once. A network repeats a few layers, and selection is what planning costs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from operator import attrgetter
from typing import NamedTuple

from convolt.backends.base import Device, Launch, Precision, Refusal, TooLarge
from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import Storage, View

_STORAGE, _NBYTES = attrgetter("storage"), attrgetter("nbytes")
_FORM = attrgetter("dtype", "shape", "strides", "offset", "is_constant")


class _Selected(NamedTuple):
    """The launches of the first step of a kind, and that step's storages."""

    operands: Sequence[Storage]
    launches: Sequence[Launch]


class Selections:
    """Remembers what devices answered. Steps are of a kind if they differ in nothing but their storages."""

    def __init__(self, precision: Precision, familiar: Set[str]) -> None:
        self._precision = precision
        self._familiar = familiar
        self._answers: dict[Hashable, _Selected | Refusal] = {}

    def launches(self, device: Device, step: Step[Op]) -> Sequence[Launch] | Refusal:
        views = (step.output, *step.inputs, *step.epilogue_operands)
        operands = list(map(_STORAGE, views))
        if (largest := max(map(_NBYTES, operands))) > device.max_buffer_bytes:
            return _too_large(largest, device)
        # Unlike equality, text tells -0.0 from 0.0.
        op = repr(step.op) if vars(step.op) else id(type(step.op))
        kind: list[Hashable] = [device, op, *map(_FORM, views), *map(operands.index, operands)]
        for stage in step.epilogue:
            kind += stage.function, isinstance(stage.operand, float) and stage.operand.hex()
        answer = self._answers.get(key := tuple(kind))
        if answer is None:
            answer = self._answers[key] = self._select(device, step, operands)
            return answer if isinstance(answer, Refusal) else answer.launches
        return answer if isinstance(answer, Refusal) else _repeated(answer, operands)

    def _select(self, device: Device, step: Step[Op], operands: Sequence[Storage]) -> _Selected | Refusal:
        try:
            launches = device.select(step, "f32" if step.op.needs_f32 else self._precision, self._familiar)
        except Refusal as refusal:
            return refusal.with_traceback(None)
        largest = max(view.storage.nbytes for launch in launches for view in launch.reads + launch.writes)
        return (
            _Selected(operands, launches)
            if largest <= device.max_buffer_bytes
            else _too_large(largest, device)
        )


def _too_large(nbytes: int, device: Device) -> TooLarge:
    return TooLarge(f"a tensor of {nbytes} bytes is over the allocation limit of {device.max_buffer_bytes}")


def _repeated(first: _Selected, operands: Sequence[Storage]) -> list[Launch]:
    """The same launches on other operands, with scratch memory and packed weights of their own."""
    counterparts = dict(zip(first.operands, operands, strict=True))

    def moved(view: View) -> View:
        storage = counterparts.get(view.storage) or _counterpart(view.storage, counterparts)
        return View(storage, view.dtype, view.shape, view.strides, view.offset)

    return [
        launch.with_views(tuple(map(moved, launch.reads)), tuple(map(moved, launch.writes)))
        for launch in first.launches
    ]


def _counterpart(storage: Storage, known: dict[Storage, Storage]) -> Storage:
    if storage not in known:
        if storage.source is not None:
            known[storage] = _counterpart(storage.source, known).derived(storage.recipe, storage.nbytes)
        else:  # a table that the selector made serves every step of the kind
            known[storage] = Storage(storage.nbytes) if storage.data is None else storage
    return known[storage]
