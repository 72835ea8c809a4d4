"""Answers one plugin's requests, until its program ends."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from convolt.atomic import atomic_file
from convolt.errors import Error, OutOfMemoryError
from convolt.frontends.ggml.settings import REPORTS_VARIABLE, BackendSettings
from convolt.frontends.ggml.worker import protocol
from convolt.frontends.ggml.worker.channel import Channel, ProgramEnded, SocketChannel, inherited_channel
from convolt.frontends.ggml.worker.described import DescribedGraph
from convolt.frontends.ggml.worker.protocol import ReplyKind, Request, RequestKind
from convolt.frontends.ggml.worker.regions import Regions, SharedRegion
from convolt.frontends.ggml.worker.release import WeightRelease, release_delay
from convolt.notices import notices

if TYPE_CHECKING:
    from convolt.frontends.ggml.engine import GraphEngine


def open_engine(settings: BackendSettings) -> GraphEngine:
    from convolt.frontends.ggml.engine import GraphEngine

    return GraphEngine(settings.device, settings.precision, settings.max_memory, settings.fallback)


def serve(make_engine: Callable[[BackendSettings], GraphEngine] = open_engine) -> NoReturn:
    """The command line has the program's process id, and then the inherited connections."""
    program_id, *handles = map(int, sys.argv[1:])
    server = _Server(inherited_channel(handles), program_id, make_engine)
    try:
        server.answer_requests()
    except ProgramEnded:
        server.leave()
    except BaseException:
        traceback.print_exc()  # the plugin shows its last line
        os._exit(1)  # an orderly exit would wait for the other threads


class _KeptNotices(logging.Handler):
    """The worker has no terminal, so notices wait for the next reply."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: deque[str] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage().removeprefix("convolt: "))


class _Server:
    def __init__(
        self, channel: Channel, program_id: int, make_engine: Callable[[BackendSettings], GraphEngine]
    ) -> None:
        self._channel, self._program_id = channel, program_id
        self._regions = Regions()
        self._release = WeightRelease(channel) if isinstance(channel, SocketChannel) else None
        self._notices = _KeptNotices()
        notices.addHandler(self._notices)
        self._has_been_asked = False
        self._leaving = threading.Lock()
        self._has_new_pages = threading.Event()
        # The device opens while the program loads its model.
        self._engine = ThreadPoolExecutor(1).submit(self._open, make_engine)
        for task in self._watch_program, self._prefault:
            threading.Thread(target=task, daemon=True).start()

    def answer_requests(self) -> NoReturn:
        while True:
            request = self._channel.receive()
            if request.kind == RequestKind.MAP:
                self._map(request)
            elif request.kind == RequestKind.UNMAP:
                self._unmap(request)
            else:
                self._answer(request)

    def leave(self) -> NoReturn:
        """Any thread may call this, even while another is deep in a driver."""
        try:
            self._leaving.acquire()
            if self._has_been_asked and (path := self._report_path()):
                is_open = self._engine.done() and not self._engine.exception()
                with atomic_file(path) as file:
                    file.write(json.dumps(self._engine.result().report() if is_open else {}).encode())
        finally:
            os._exit(0)

    def _open(self, make_engine: Callable[[BackendSettings], GraphEngine]) -> GraphEngine:
        release_delay()  # a wrong value is reported even if no weight is ever released
        return make_engine(BackendSettings.from_variables())

    def _watch_program(self) -> None:
        while self._channel.wait_for_nudge():
            self._has_new_pages.set()
        self.leave()

    def _prefault(self) -> None:
        while self._has_new_pages.wait():
            self._has_new_pages.clear()
            deque(map(SharedRegion.prefault, list(self._regions.values())), maxlen=0)  # keeps no region alive

    def _map(self, request: Request) -> None:
        if request.region in self._regions:
            self._regions[request.region].move_to_file(request.descriptor)
        else:
            with suppress(OSError):  # on Windows, the program may have freed it already
                self._regions[request.region] = SharedRegion(request, self._program_id)
            self._has_new_pages.set()
        if request.descriptor is not None:
            os.close(request.descriptor)

    def _unmap(self, request: Request) -> None:
        self._regions.pop(request.region, None)
        held_weights = request.amount
        if held_weights and self._has_been_asked and not self._engine.exception():
            with suppress(Error):  # a lost device is reported by the next compute
                self._engine.result().forget_weights()

    def _answer(self, request: Request) -> None:
        if not self._has_been_asked:
            self._has_been_asked = True
            if path := self._report_path():
                with suppress(OSError):
                    path.touch()  # empty, it tells `convolt ggml` that a report is to come
        failure = ""
        try:
            answer = self._ask_engine(request)
        except Exception as error:
            answer, failure = _status_and_line(error)
        while self._notices.lines:
            self._channel.reply_with_line(ReplyKind.SAY, 0, self._notices.lines.popleft())
        self._channel.reply_with_line(ReplyKind.DONE, answer, failure)

    def _ask_engine(self, request: Request) -> int:
        engine = self._engine.result()
        graph = DescribedGraph(request, self._regions, self._channel, self._note_upload)
        if request.kind == RequestKind.SUPPORTS:
            return engine.supports(graph.describe())
        engine.compute(request.key, graph.describe, graph)
        return protocol.STATUS_SUCCESS

    def _note_upload(self, region: SharedRegion) -> None:
        if self._release:
            self._release.schedule(region)

    def _report_path(self) -> Path | None:
        folder = os.environ.get(REPORTS_VARIABLE)
        return Path(folder, f"{self._program_id}-{os.getpid()}.json") if folder else None


def _status_and_line(error: Exception) -> tuple[int, str]:
    if isinstance(error, OutOfMemoryError):
        return protocol.STATUS_ALLOCATION_FAILED, str(error)
    if isinstance(error, MemoryError):
        return protocol.STATUS_ALLOCATION_FAILED, "there is not enough memory"
    if isinstance(error, Error):
        return protocol.STATUS_FAILED, str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}, line {frame.lineno}"
    return protocol.STATUS_FAILED, f"a fault in convolt ({where}): {type(error).__name__}: {error}"
