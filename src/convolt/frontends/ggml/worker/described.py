"""A graph as the plugin has described it in shared memory. Nothing of it is read until it is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import DeviceError
from convolt.frontends.ggml.description import GgmlGraph, GgmlTensor
from convolt.frontends.ggml.worker.channel import Channel
from convolt.frontends.ggml.worker.protocol import NAME_BYTES, NAME_SLOTS, PLACE, RECORD, ReplyKind, Request
from convolt.frontends.ggml.worker.regions import SharedRegion

_RECORDS_START = NAME_SLOTS * NAME_BYTES


class DescribedGraph:
    """It is the `ProgramMemory` of one request."""

    def __init__(
        self,
        request: Request,
        regions: Mapping[int, SharedRegion],
        channel: Channel,
        note_upload: Callable[[SharedRegion], None],
    ) -> None:
        self._request, self._regions, self._channel = request, regions, channel
        self._note_upload = note_upload
        self._description = regions[request.region].bytes.data

    def describe(self) -> GgmlGraph:
        name = functools.cache(self._name_in)

        def tensor(fields: tuple[Any, ...]) -> GgmlTensor:
            sources = [None if index < 0 else index for index in fields[4:14]]
            while sources and sources[-1] is None:
                sources.pop()
            return GgmlTensor(
                op=name(fields[0]),
                type=name(fields[1]),
                is_visible=bool(fields[2]),
                is_weight=bool(fields[3]),
                sources=tuple(sources),
                owner=None if fields[14] < 0 else fields[14],
                ne=fields[15:19],
                nb=fields[19:23],
                owner_offset=fields[23],
                params=fields[24],
            )

        end = _RECORDS_START + self._request.amount * RECORD.size
        tensors = map(tensor, RECORD.iter_unpack(self._description[_RECORDS_START:end]))
        nodes = np.frombuffer(self._description, np.int32, self._request.nodes, end)
        return GgmlGraph(tuple(tensors), tuple(nodes.tolist()))

    def bytes_of(self, tensor: int) -> NDArray[np.uint8]:
        region, offset, size = self._place_of(tensor)
        return region.bytes[offset : offset + size] if region else np.empty(0, np.uint8)

    def version_of(self, tensor: int) -> Hashable:
        region, offset, size = self._place_of(tensor)
        fields = RECORD.unpack_from(self._description, _RECORDS_START + tensor * RECORD.size)
        form = self._name_in(fields[1]), fields[15:23]  # its type, lengths and strides
        return (region.id, offset, region.count_writes(offset, size), form) if region else form

    def mark_written(self, tensor: int) -> None:
        region, offset, size = self._place_of(tensor)
        if region:
            region.mark_written(offset, size)

    def mark_uploaded(self, tensor: int) -> None:
        if region := self._place_of(tensor)[0]:
            self._note_upload(region)

    def run_on_host(self, nodes: range) -> None:
        self._channel.reply(ReplyKind.RUN_ON_HOST, nodes.start, len(nodes))
        if self._channel.receive().amount:
            raise DeviceError("the program's own CPU backend failed")

    def _name_in(self, slot: int) -> str:
        return bytes(self._description[slot * NAME_BYTES :][:NAME_BYTES]).rstrip(b"\0").decode()

    def _place_of(self, tensor: int) -> tuple[SharedRegion | None, int, int]:
        """An empty tensor may be in no region."""
        start = _RECORDS_START + (tensor + 1) * RECORD.size - PLACE.size
        region, offset, size = PLACE.unpack_from(self._description, start)
        return self._regions[region] if region else None, offset, size
