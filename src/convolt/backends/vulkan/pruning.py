"""Removes from a kernel's SPIR-V the branches that its specialisation constants rule out.

A kernel has a path for every type, layout and epilogue. Mesa inlines all of them before it looks at a
constant, which takes it many times as long as compiling what is left. So this follows the constants through
the calls, and drops each block that no call reaches. The constants themselves stay for the driver to fold.

It reads SPIR-V as Slang writes it: with variables in place of OpPhi, and a merge block for every branch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from convolt.backends.gpu.spirv import (
    HEADER_WORDS,
    SPEC_ID,
    Instruction,
    Opcode,
    assembled,
    instructions,
)

Known = int | None  # a 32-bit integer or a truth value; None if it depends on the data

_OPERATIONS: dict[int, Callable[..., int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.NOT: operator.not_,
    Opcode.SELECT: lambda condition, first, second: first if condition else second,
    Opcode.EQUAL: operator.eq,
    Opcode.UNEQUAL: operator.ne,
    Opcode.GREATER: operator.gt,
    Opcode.AT_LEAST: operator.ge,
    Opcode.LESS: operator.lt,
    Opcode.AT_MOST: operator.le,
    Opcode.SHIFT_RIGHT: lambda value, bits: value >> (bits & 31),
    Opcode.OR: operator.or_,
    Opcode.AND: operator.and_,
}


def pruned(code: bytes, constants: Mapping[int, int]) -> bytes:
    """Returns a module that computes the same, given these values of its constants, by their ids."""
    module = _parsed(code)
    reached = _Reach(module, constants).targets
    body = [each for function in module.functions.values() for each in _rewritten(function, reached)]
    return assembled(code[: 4 * HEADER_WORDS], [*module.preamble, *body])


@dataclass
class _Function:
    head: list[Instruction] = field(default_factory=list)  # with the parameters
    blocks: dict[int, list[Instruction]] = field(default_factory=dict)  # by label
    followed: dict[int, list[Instruction]] = field(default_factory=dict)  # what of each can carry a constant
    flags: set[int] = field(default_factory=set)  # its variables of truth values, as `&&` and `||` make


class _Module:
    def __init__(self, code: bytes) -> None:
        self.preamble: list[Instruction] = []
        self.functions: dict[int, _Function] = {}
        self.integer_types: set[int] = set()
        self._flag_types: set[int] = set()
        function = None
        for opcode, operands in instructions(code):
            if opcode == Opcode.FUNCTION:
                function = self.functions[operands[1]] = _Function()
                block = function.head
            if function is None:
                self._declare(opcode, operands)
            elif opcode == Opcode.LABEL:
                block, followed = function.blocks[operands[0]], function.followed[operands[0]] = [], []
            elif opcode != Opcode.FUNCTION_END:
                assert opcode != Opcode.PHI
                block.append((opcode, operands))
                if function.blocks and self._is_followed(opcode, operands, function.flags):
                    followed.append((opcode, operands))

    def _declare(self, opcode: int, operands: Sequence[int]) -> None:
        if opcode == Opcode.ENTRY_POINT:
            self.entry = operands[1]
        elif opcode == Opcode.TYPE_INT and operands[1] == 32:
            self.integer_types.add(operands[0])
        elif opcode == Opcode.TYPE_BOOL or (
            opcode == Opcode.TYPE_POINTER and operands[2] in self._flag_types
        ):
            self._flag_types.add(operands[0])
        if opcode != Opcode.NAME:  # which may name a value that is dropped
            self.preamble.append((opcode, operands))

    def _is_followed(self, opcode: int, operands: Sequence[int], flags: set[int]) -> bool:
        if opcode == Opcode.VARIABLE and operands[0] in self._flag_types:
            flags.add(operands[1])
        if opcode in (Opcode.LOAD, Opcode.STORE):
            return operands[2 if opcode == Opcode.LOAD else 0] in flags
        return opcode in _OPERATIONS or opcode in (Opcode.FUNCTION_CALL, Opcode.RETURN_VALUE)


_parsed = functools.lru_cache(16)(_Module)


class _Reach:
    """Runs the kernel on its constants alone. `targets` has each block that it reaches, and where it goes."""

    def __init__(self, module: _Module, constants: Mapping[int, int]) -> None:
        self.targets: dict[int, set[int]] = {}
        self._functions = module.functions
        self._returned: dict[tuple[int, tuple[Known, ...]], Known] = {}
        self._globals: dict[int, Known] = {}
        given = {}
        for opcode, operands in module.preamble:
            if opcode == Opcode.DECORATE and operands[1] == SPEC_ID and operands[2] in constants:
                given[operands[0]] = constants[operands[2]]
            elif opcode in (Opcode.CONSTANT, Opcode.SPEC_CONSTANT) and operands[0] in module.integer_types:
                self._globals[operands[1]] = _signed(given.get(operands[1], operands[2]))
            elif opcode in (Opcode.CONSTANT_TRUE, Opcode.CONSTANT_FALSE):
                self._globals[operands[1]] = opcode == Opcode.CONSTANT_TRUE
            elif opcode == Opcode.SPEC_CONSTANT_OP and operands[2] in _OPERATIONS:
                self._globals[operands[1]] = _computed(operands[2], operands[3:], self._globals)
        self._call(module.entry, ())

    def _call(self, name: int, arguments: tuple[Known, ...]) -> Known:
        if (name, arguments) not in self._returned:
            function = self._functions[name]
            parameters = (operands[1] for _, operands in function.head[1:])
            values = self._globals | dict(zip(parameters, arguments, strict=True))
            varying: set[int] = set()
            while True:  # again whenever a flag that was taken for a constant proves to vary
                before = len(varying)
                results = self._walk(function, dict(values), varying)
                if len(varying) == before:
                    break
            self._returned[name, arguments] = results.pop() if len(results) == 1 else None
        return self._returned[name, arguments]

    def _walk(self, function: _Function, values: dict[int, Known], varying: set[int]) -> set[Known]:
        """Visits each block that can run, after one that leads to it. Returns the function's results."""
        results: set[Known] = set()
        waiting = [next(iter(function.blocks))]
        seen = set(waiting)
        while waiting:
            label = waiting.pop()
            for opcode, operands in function.followed[label]:
                if opcode == Opcode.FUNCTION_CALL:
                    varying.update(function.flags.intersection(operands[3:]))
                    arguments = (None if id_ in varying else values.get(id_) for id_ in operands[3:])
                    values[operands[1]] = self._call(operands[2], tuple(arguments))
                elif opcode == Opcode.STORE:
                    if values.setdefault(operands[0], stored := values.get(operands[1])) != stored:
                        varying.add(operands[0])
                elif opcode == Opcode.LOAD:
                    values[operands[1]] = None if operands[2] in varying else values.get(operands[2])
                elif opcode == Opcode.RETURN_VALUE:
                    results.add(values.get(operands[0]))
                else:
                    values[operands[1]] = _computed(opcode, operands[2:], values)
            taken = _taken(*function.blocks[label][-1], values)
            self.targets.setdefault(label, set()).update(taken)
            waiting += taken - seen
            seen |= taken
        return results


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _computed(opcode: int, operands: Sequence[int], values: Mapping[int, Known]) -> Known:
    given = list(map(values.get, operands))
    return None if None in given else _signed(_OPERATIONS[opcode](*given))


def _taken(opcode: int, operands: Sequence[int], values: Mapping[int, Known]) -> set[int]:
    """Returns the blocks to which a block's last instruction can lead."""
    if opcode == Opcode.BRANCH:
        return {operands[0]}
    if opcode == Opcode.BRANCH_CONDITIONAL:
        value = values.get(operands[0])
        return set(operands[1:3]) if value is None else {operands[1 if value else 2]}
    if opcode == Opcode.SWITCH:
        value, cases = values.get(operands[0]), dict(zip(operands[2::2], operands[3::2], strict=True))
        return {operands[1], *cases.values()} if value is None else {cases.get(value % 2**32, operands[1])}
    return set()


def _rewritten(function: _Function, reached: Mapping[int, set[int]]) -> Iterator[Instruction]:
    blocks = function.blocks  # a function that nothing calls stays whole, and drivers pass over it
    if next(iter(blocks)) in reached:
        kept = {
            label: _narrowed(block, reached[label]) for label, block in blocks.items() if label in reached
        }
        # A construct must name its merge block, and a loop its continue block, though nothing reaches them.
        for label, (opcode, operands) in [(each, b[-2]) for each, b in kept.items() if len(b) > 1]:
            if opcode in (Opcode.SELECTION_MERGE, Opcode.LOOP_MERGE):
                kept.setdefault(operands[0], [(Opcode.UNREACHABLE, ())])
            if opcode == Opcode.LOOP_MERGE:
                kept.setdefault(operands[1], [(Opcode.BRANCH, (label,))])
        blocks = {label: kept[label] for label in blocks if label in kept}
    yield from function.head
    for label, block in blocks.items():
        yield Opcode.LABEL, (label,)
        yield from block
    yield Opcode.FUNCTION_END, ()


def _narrowed(block: list[Instruction], targets: set[int]) -> list[Instruction]:
    """Returns the block, leading only to these targets."""
    opcode, operands = block[-1]
    if opcode == Opcode.BRANCH_CONDITIONAL and len(targets) == 1:
        return [*block[:-2], (Opcode.BRANCH, tuple(targets))]
    if opcode == Opcode.SWITCH:
        default = operands[1] if operands[1] in targets else min(targets)
        cases = zip(operands[2::2], operands[3::2], strict=True)
        kept = (word for case in cases if case[1] in targets - {default} for word in case)
        return [*block[:-1], (opcode, (operands[0], default, *kept))]
    return block
