"""Runs and times rival sequences of launches on the same random operands."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.backends.base import Download, Launch, Place, Recording, Upload
from convolt.backends.gpu.device import GpuDevice
from convolt.formats.codecs.sampling import random_blocks
from convolt.graph.view import Storage, View
from convolt.harness.stored_values import decoded
from convolt.harness.timing import MAX_REPEATS

_BATCH_SECONDS = 0.005
_DISTINCT_BLOCKS = 65_537  # a prime, so that the pattern never falls in step with rows


class Batch(NamedTuple):
    setup: Recording  # packs the weights
    runs: Recording
    repeats: int


class Bench:
    """Holds the device memory of a race, in which all rivals read the same operands and write `output`."""

    def __init__(self, device: GpuDevice, output: View, rivals: Sequence[Sequence[Launch]]) -> None:
        self._device, self._output = device, output
        self._blank = _random_bytes(output)  # the output's storage may hold an input too
        self._places = {output.storage: self._allocate(output.storage)}
        launches = [launch for rival in rivals for launch in rival]
        device.compile(launches)
        # Rivals never run together, so the first scratch tensors of all share a buffer, and so on.
        for sharers in itertools.zip_longest(*map(self._scratch, rivals)):
            present = [storage for storage in sharers if storage]
            self._places |= dict.fromkeys(present, self._allocate(*present))
        for view in (view for launch in launches for view in launch.reads):
            if view.storage not in self._places:
                self._places[view.storage] = self._allocate(view.storage)
                device.execute([Upload(_random_bytes(view), self._places[view.storage])])

    def result(self, launches: Sequence[Launch]) -> NDArray[np.float64]:
        place, memory = self._places[self._output.storage], np.empty_like(self._blank)
        self._device.execute([Upload(self._blank, place), self._record(launches), Download(place, memory)])
        return np.asarray(decoded(self._output.array(memory), self._output.dtype), np.float64)

    def batch(self, launches: Sequence[Launch]) -> Batch:
        """Records the launches with enough repeats to hide the cost of a submit."""
        setup = self._record([launch for launch in launches if launch.is_setup])
        timed = [launch for launch in launches if not launch.is_setup]
        batch = Batch(setup, self._record(timed), 1)
        for _ in range(2):  # the first estimate is mostly the submit
            repeats = min(round(_BATCH_SECONDS / self.seconds(batch)) + 1, MAX_REPEATS)
            batch = Batch(setup, self._record(timed, repeats), repeats)
        return batch

    def seconds(self, batch: Batch) -> float:
        """Runs a batch, and returns the seconds that one of its repeats took."""
        self._device.execute([batch.setup])
        start = time.perf_counter()
        self._device.execute([batch.runs])
        return (time.perf_counter() - start) / batch.repeats

    def _scratch(self, launches: Sequence[Launch]) -> list[Storage]:
        written = dict.fromkeys(view.storage for launch in launches for view in launch.writes)
        return [storage for storage in written if storage is not self._output.storage]

    def _record(self, launches: Sequence[Launch], repeats: int = 1) -> Recording:
        return self._device.record(launches, self._places, repeats)

    def _allocate(self, *storages: Storage) -> Place:
        return Place(self._device.allocate(max(1, *(storage.nbytes for storage in storages))))


def _random_bytes(view: View) -> NDArray[np.uint8]:
    """Returns valid random values of the view's type, enough to fill its whole storage."""
    blocks = min(view.storage.nbytes // view.dtype.block_bytes + 1, _DISTINCT_BLOCKS)
    pattern = random_blocks(np.random.default_rng(view.shape), view.dtype, [blocks * view.dtype.block_size])
    return np.resize(pattern, view.storage.nbytes)
