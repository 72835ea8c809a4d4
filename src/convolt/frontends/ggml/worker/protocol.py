"""What the plugin and its worker say to each other. plugin/source/protocol.h explains each field."""

from __future__ import annotations

from enum import IntEnum
from struct import Struct
from typing import NamedTuple

REQUEST = Struct("=4Q16s")
REPLY = Struct("=3q")
OFFER = Struct("=2Q")
RECORD = Struct("=4H10iq4q4QQ64s3Q")
PLACE = Struct("=3Q")  # the end of a record: region, offset and bytes

MAX_LINE = 1024
GRANULE = 1 << 16
NAME_SLOTS, NAME_BYTES = 512, 32

STATUS_SUCCESS, STATUS_FAILED, STATUS_ALLOCATION_FAILED = 0, -1, -2


class RequestKind(IntEnum):
    MAP = 0
    UNMAP = 1
    COMPUTE = 2
    SUPPORTS = 3
    HOST_DONE = 4


class ReplyKind(IntEnum):
    DONE = 0
    RUN_ON_HOST = 1
    SAY = 2


class Request(NamedTuple):
    kind: int
    region: int
    amount: int
    nodes: int
    key: bytes
    descriptor: int | None = None  # of the memory to map, except on Windows
