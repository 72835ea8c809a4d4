"""The worker's ends of its connections to the plugin. They are inherited, so nobody else can reach them.

Requests and replies take turns on one. The other is read at all times, and so shows when the program ends.
"""

from __future__ import annotations

import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from convolt.frontends.ggml.worker.protocol import MAX_LINE, OFFER, REPLY, REQUEST, ReplyKind, Request

_NUDGES_AT_ONCE = 4096


class ProgramEnded(BaseException):
    """Says that the program is gone. It is no `Exception`, so that no handler of failures catches it."""


class Channel(ABC):
    def receive(self) -> Request:
        message, descriptor = b"", None
        while len(message) < REQUEST.size:
            try:
                part, descriptors = self._read(REQUEST.size - len(message))
            except ConnectionError:
                raise ProgramEnded from None
            if not part:
                raise ProgramEnded
            message += part
            descriptor = descriptors[0] if descriptors else descriptor
        return Request._make((*REQUEST.unpack(message), descriptor))

    def reply(self, kind: ReplyKind, first: int, amount: int, text: bytes = b"") -> None:
        try:
            self._write(REPLY.pack(kind, first, amount) + text)
        except OSError:
            raise ProgramEnded from None

    def reply_with_line(self, kind: ReplyKind, first: int, line: str) -> None:
        printable = "".join(char if char.isprintable() else " " for char in line)
        text = printable.encode()[: MAX_LINE - 1]
        self.reply(kind, first, len(text), text)

    @abstractmethod
    def wait_for_nudge(self) -> bool:
        """Waits until the program has written to new pages. Returns False if it has ended instead."""

    @abstractmethod
    def _read(self, size: int) -> tuple[bytes, list[int]]: ...

    @abstractmethod
    def _write(self, message: bytes) -> None: ...


class SocketChannel(Channel):
    def __init__(self, descriptors: Sequence[int]) -> None:
        self._requests, self._side = (socket.socket(fileno=number) for number in descriptors)
        self._requests.set_inheritable(False)
        self._side.set_inheritable(False)

    def wait_for_nudge(self) -> bool:
        try:
            return bool(self._side.recv(_NUDGES_AT_ONCE))
        except ConnectionError:
            return False

    def offer(self, region: int, writes: int, descriptor: int) -> None:
        socket.send_fds(self._side, [OFFER.pack(region, writes)], [descriptor])

    def _read(self, size: int) -> tuple[bytes, list[int]]:
        return socket.recv_fds(self._requests, size, 1)[:2]

    def _write(self, message: bytes) -> None:
        self._requests.sendall(message)


class PipeChannel(Channel):
    def __init__(self, descriptors: Sequence[int]) -> None:
        self._requests, self._replies, self._side = descriptors

    def wait_for_nudge(self) -> bool:
        return bool(os.read(self._side, _NUDGES_AT_ONCE))

    def _read(self, size: int) -> tuple[bytes, list[int]]:
        return os.read(self._requests, size), []

    def _write(self, message: bytes) -> None:
        os.write(self._replies, message)


def inherited_channel(handles: Sequence[int]) -> Channel:
    if sys.platform == "win32":
        import msvcrt

        return PipeChannel([msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for handle in handles])
    return SocketChannel(handles)
