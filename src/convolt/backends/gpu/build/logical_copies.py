"""Spells out each OpCopyLogical member by member.

Slang uses it to copy a struct out of the argument block, and Mesa 22.3 then fails to parse the module ("Type
mismatch for SPIR-V SSA value").
"""

from __future__ import annotations

import itertools
import struct

from convolt.backends.gpu.spirv import HEADER_WORDS, Opcode, instructions

_ID_BOUND = 3  # its word in the header


def expand_logical_copies(code: bytes) -> bytes:
    output = list(struct.unpack_from(f"<{HEADER_WORDS}I", code))
    new_ids = itertools.count(output[_ID_BOUND])
    members: dict[int, list[int]] = {}  # of each struct and array type
    constants: dict[int, int] = {}
    type_of: dict[int, int] = {}  # of each struct and array value

    def emit(opcode: int, *operands: int) -> None:
        output.extend([(len(operands) + 1) << 16 | opcode, *operands])

    def copy(target_type: int, target: int, source_type: int, source: int) -> None:
        parts = []
        for index, (wanted, given) in enumerate(zip(members[target_type], members[source_type], strict=True)):
            emit(Opcode.COMPOSITE_EXTRACT, given, part := next(new_ids), source, index)
            if wanted != given:
                copy(wanted, converted := next(new_ids), given, part)
                part = converted
            parts.append(part)
        emit(Opcode.COMPOSITE_CONSTRUCT, target_type, target, *parts)

    for opcode, operands in instructions(code):
        if opcode == Opcode.CONSTANT:
            constants[operands[1]] = operands[2]
        elif opcode == Opcode.TYPE_STRUCT:
            members[operands[0]] = list(operands[1:])
        elif opcode == Opcode.TYPE_ARRAY:
            members[operands[0]] = [operands[1]] * constants[operands[2]]
        elif len(operands) > 1 and operands[0] in members:
            type_of[operands[1]] = operands[0]
        if opcode == Opcode.COPY_LOGICAL:
            copy(operands[0], operands[1], type_of[operands[2]], operands[2])
        else:
            emit(opcode, *operands)
    output[_ID_BOUND] = next(new_ids)
    return struct.pack(f"<{len(output)}I", *output)
