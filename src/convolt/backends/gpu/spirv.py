"""SPIR-V's instructions, as far as convolt reads or rewrites them."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

HEADER_WORDS = 5
SPEC_ID = 1  # a decoration

Instruction = tuple[int, Sequence[int]]  # an opcode and its operands


class Opcode(IntEnum):
    NAME = 5
    MEMBER_NAME = 6
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    DECORATE = 71
    MEMBER_DECORATE = 72
    COMPOSITE_CONSTRUCT = 80
    COMPOSITE_EXTRACT = 81
    ADD = 128
    SUBTRACT = 130
    MULTIPLY = 132
    NOT = 168
    SELECT = 169
    EQUAL = 170
    UNEQUAL = 171
    GREATER = 173
    AT_LEAST = 175
    LESS = 177
    AT_MOST = 179
    SHIFT_RIGHT = 195
    OR = 197
    AND = 199
    PHI = 245
    LOOP_MERGE = 246
    SELECTION_MERGE = 247
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    SWITCH = 251
    RETURN_VALUE = 254
    UNREACHABLE = 255
    COPY_LOGICAL = 400
    TYPE_COOPERATIVE_MATRIX = 4456


def instructions(code: bytes) -> Iterator[Instruction]:
    """Yields each instruction's opcode and operands."""
    words, at = struct.unpack(f"<{len(code) // 4}I", code), HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def assembled(header: bytes, body: Iterable[Instruction]) -> bytes:
    words: list[int] = []
    for opcode, operands in body:
        words += ((len(operands) + 1) << 16 | opcode, *operands)
    return header + struct.pack(f"<{len(words)}I", *words)
