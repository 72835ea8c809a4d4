"""Reads what a kernel needs, and how to call it, out of its SPIR-V, so that no list is kept by hand."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from convolt.backends.gpu.spirv import SPEC_ID, Opcode, instructions
from convolt.errors import DeviceError

_LOCAL_SIZE_MODE = 17
_ARRAY_STRIDE, _OFFSET = 6, 35  # decorations
_UNIFORM, _WORKGROUP = 2, 4  # storage classes


# The device features behind each capability. Slang never declares 16-bit storage, so it goes with the types.
_FEATURES: dict[int, tuple[str, ...]] = {
    1: (),  # Shader
    5347: (),  # PhysicalStorageBufferAddresses, which every device that we list has
    9: ("float16", "storage16"),
    22: ("int16", "storage16"),
    61: (),  # GroupNonUniform, which Vulkan requires
    62: ("votes",),
    4433: ("storage16",),
    4434: ("storage16",),
    5345: ("memory_model",),
    5346: ("memory_model",),
    5430: ("matrix_reductions",),
    5431: ("matrix_conversions",),
    6022: ("matrices",),
}


class Module:
    def __init__(self, code: bytes) -> None:
        self._by_opcode: dict[int, list[Sequence[int]]] = defaultdict(list)
        for opcode, operands in instructions(code):
            self._by_opcode[opcode].append(operands)
        type_opcodes = [opcode for opcode in Opcode if opcode.name.startswith("TYPE_")]
        self._types = {id_: (op, rest) for op in type_opcodes for id_, *rest in self._by_opcode[op]}
        self._constants = {id_: value for _, id_, value, *_ in self._by_opcode[Opcode.CONSTANT]}
        self._member_names = {(w[0], w[1]): _text(w[2:]) for w in self._by_opcode[Opcode.MEMBER_NAME]}
        decorations = self._by_opcode[Opcode.MEMBER_DECORATE]
        self._offsets = {(w[0], w[1]): w[3] for w in decorations if w[2] == _OFFSET}

    def describe(self) -> dict[str, Any]:
        """Returns the fields of a manifest entry that the code itself determines."""
        names = {words[0]: _text(words[1:]) for words in self._by_opcode[Opcode.NAME]}
        modes = self._by_opcode[Opcode.EXECUTION_MODE]
        matrices = self._by_opcode[Opcode.TYPE_COOPERATIVE_MATRIX]
        (arguments,) = self._variables(_UNIFORM)
        return {
            "threads": next(words[2] for words in modes if words[1] == _LOCAL_SIZE_MODE),
            "shared_bytes": sum(map(self._size, self._variables(_WORKGROUP))),
            "features": sorted(set(self._features())),
            "matrix_size": self._constants[matrices[0][4]] if matrices else 0,
            "constants": {names[id_]: number for id_, number in self._decorated(SPEC_ID).items()},
            "arguments": {path.lstrip("."): field for path, field in self._fields(arguments, "", 0)},
        }

    def _features(self) -> Iterator[str]:
        for (capability,) in self._by_opcode[Opcode.CAPABILITY]:
            if capability not in _FEATURES:
                raise DeviceError(f"a kernel uses SPIR-V capability {capability}, which no host enables")
            yield from _FEATURES[capability]

    def _decorated(self, decoration: int) -> dict[int, int]:
        return {words[0]: words[2] for words in self._by_opcode[Opcode.DECORATE] if words[1] == decoration}

    def _variables(self, storage_class: int) -> list[int]:
        """Lists the types of the variables in one of SPIR-V's storage classes."""
        variables = self._by_opcode[Opcode.VARIABLE]
        return [self._types[words[0]][1][1] for words in variables if words[2] == storage_class]

    def _size(self, type_id: int) -> int:
        opcode, operands = self._types[type_id]
        if opcode == Opcode.TYPE_ARRAY:
            return self._size(operands[0]) * self._constants[operands[1]]
        if opcode == Opcode.TYPE_VECTOR:
            return self._size(operands[0]) * (4 if operands[1] == 3 else operands[1])
        if opcode == Opcode.TYPE_STRUCT:
            return sum(map(self._size, operands))
        return operands[0] // 8

    def _fields(self, type_id: int, path: str, offset: int) -> Iterator[tuple[str, tuple[int, str]]]:
        """Yields the dotted path, offset and `struct` format of each scalar, vector and pointer in a type."""
        opcode, operands = self._types[type_id]
        if opcode == Opcode.TYPE_STRUCT:
            for index, member in enumerate(operands):
                name = self._member_names[type_id, index]
                # Slang wraps an array in a struct with the one member `data`.
                wrapper = len(operands) == 1 and name == "data"
                member_path = path if wrapper else f"{path}.{name}"
                yield from self._fields(member, member_path, offset + self._offsets[type_id, index])
        elif opcode == Opcode.TYPE_ARRAY:
            stride = self._decorated(_ARRAY_STRIDE)[type_id]
            for index in range(self._constants[operands[1]]):
                yield from self._fields(operands[0], f"{path}.{index}", offset + index * stride)
        else:
            yield path, (offset, self._format(type_id))

    def _format(self, type_id: int) -> str:
        opcode, operands = self._types[type_id]
        if opcode == Opcode.TYPE_VECTOR:
            return self._format(operands[0]) * operands[1]
        if opcode == Opcode.TYPE_INT:
            return "i" if operands[1] else "I"
        return "Q" if opcode == Opcode.TYPE_POINTER else "f"


def _text(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
