"""Reads a pickle as plain data. Nothing that it names is imported or called: a call is only written down.

`pickle`'s own readers, even with `find_class` overridden, let a few bytes allocate gigabytes, or hash a
tuple so deep that the process crashes. So here every sequence is a list, and every key a string or an int.
"""

from __future__ import annotations

import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convolt.input_limits import HEADER_VALUES


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A call that the pickle asks for, or a function or class that it only names."""

    name: str
    arguments: Sequence[Any] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Reference:
    """A pickle's reference to something that is kept outside it, such as a tensor's storage."""

    description: Any


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCE_LENGTHS = {"EMPTY_LIST": 0, "EMPTY_SET": 0, "EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_pickle(stream: Any, subject: object, references: list[Reference] | None = None) -> Any:
    """Reads the next pickle of a memory map or `BytesIO`. Unlike a file, they allocate only what they hold.

    `references` collects all of its references. Damage raises `ValueError` or `LookupError`.
    """
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        HEADER_VALUES.check(count, subject)
        machine.step(opcode, argument)
        if references is not None and opcode.name == "BINPERSID":
            references.append(machine.stack[-1])
    return machine.stack.pop()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        stack = self.stack
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else _small(argument)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "DUP":
                stack.append(stack[-1])
            case "POP" | "BUILD":  # an object's state is of no use to us
                stack.pop()
            case "POP_MARK":
                self._take()
            case "TUPLE" | "LIST" | "FROZENSET":
                stack.append(self._take())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if name == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "EMPTY_DICT":
                stack.append({})
            case "DICT":
                stack.append(_dictionary(self._take()))
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                if isinstance(stack[-1], dict):
                    stack[-1] |= _dictionary(items)
            case "GLOBAL":
                stack.append(Call(argument.partition(" ")[2]))
            case "STACK_GLOBAL":
                function = self._take(2)[1]
                stack.append(Call(function if isinstance(function, str) else ""))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(_call(*self._take(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "INST" | "OBJ":  # Python 2's old-style classes
                self._take()
                stack.append(Call("object"))
            case "BINPERSID":
                stack.append(Reference(stack.pop()))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _SEQUENCE_LENGTHS:
                stack.append(self._take(_SEQUENCE_LENGTHS[name]))
            case _ if argument is not None and not opcode.stack_before:  # a number, text or bytes
                stack.append(argument)
            case _:
                raise ValueError(f"it uses the opcode {name}")

    def _take(self, count: int | None = None) -> list[Any]:
        """Removes and returns the stack's top `count` items, or those above the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its stack is empty")
        items, self.stack[start:] = self.stack[start:], []
        return items


def _small(number: int) -> int:
    """Refuses a large memo key, since large numbers can be chosen to share a hash."""
    if not 0 <= number < 2**32:
        raise ValueError("its memo is out of range")
    return number


def _dictionary(items: list[Any]) -> dict[str | int, Any]:
    pairs = zip(items[::2], items[1::2], strict=True)
    return {
        key: value
        for key, value in pairs
        if isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 64)
    }


def _call(function: Any, arguments: Any) -> Any:
    if isinstance(function, Reference):  # older files keep a network's class as ("module", class, source...)
        match function.description:
            case ["module", Call() as named, *_]:
                function = named
    if not isinstance(function, Call) or not isinstance(arguments, list):
        raise ValueError("it calls what is no function")
    if function.name != "OrderedDict":
        return Call(function.name, arguments)
    # Python 2 passes the items. They are used up, so that they cannot be copied over and over.
    pairs = arguments[0] if arguments and isinstance(arguments[0], list) else []
    items = [item for pair in pairs if isinstance(pair, list) and len(pair) == 2 for item in pair]
    pairs.clear()
    return _dictionary(items)
