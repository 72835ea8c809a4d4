"""Constants on a device. Programs, and one program's shapes, share those with equal content."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from convolt.backends.base import Device, Launch, Place, Upload
from convolt.cores import thread_count
from convolt.errors import Error
from convolt.forks import unlocked_after_fork
from convolt.graph.host_bytes import HostBytes
from convolt.graph.memory import Lifetime, aligned, plan_memory
from convolt.graph.view import Role, Storage

Item = TypeVar("Item")

# An entry lasts as long as some program holds its place.
_resident: MutableMapping[Device, MutableMapping[Hashable, Place]] = weakref.WeakKeyDictionary()
_loading = unlocked_after_fork(threading.RLock())  # computing a folded constant loads its sources

# Whoever shares one constant keeps its whole buffer. Unrelated networks have small ones in common, such
# as a bias of zeros, so those lie apart from the weights.
_SMALL_BYTES = 2**16
_UPLOAD_BYTES = 2**28
_AHEAD_BYTES = 2**22  # take long enough to upload that pipelines are made meanwhile
_AHEAD_LAUNCHES = 32  # between looks at whether to stop


class Constants:
    """The constants that `launches` read. `setup` makes those that have no data."""

    def __init__(self, device: Device, setup: Sequence[Launch], launches: Sequence[Launch]) -> None:
        self._device = device
        self._launches = launches
        self._wanted = _constants_read(launches)
        self._setup = setup
        self._distinct = {storage.key: storage for storage in self._wanted}
        self.nbytes = _total(self._distinct.values())
        # The least that loading needs besides.
        derived = [each for each in self._distinct.values() if each.source is not None]
        self.scratch_bytes = max([_total(_sources(each)) for each in derived], default=0)

    @functools.cached_property
    def _makers(self) -> dict[Storage, list[Launch]]:
        makers: dict[Storage, list[Launch]] = defaultdict(list)
        for launch in self._setup:
            for view in launch.writes:
                makers[view.storage].append(launch)
        return makers

    def resident(self) -> dict[Hashable, Place]:
        on_device = _resident.setdefault(self._device, weakref.WeakValueDictionary())
        return {key: place for key in self._distinct if (place := on_device.get(key)) is not None}

    def missing_bytes(self, resident: Container[Hashable]) -> int:
        return _total(storage for key, storage in self._distinct.items() if key not in resident)

    def load(self, scratch_bytes: int) -> dict[Storage, Place]:
        """Packs as many at a time as have their sources within `scratch_bytes`, and one at least."""
        with _loading:
            by_key = self.resident()
            missing = [storage for key, storage in self._distinct.items() if key not in by_key]
            adopted = _adopted(self._device, missing)
            missing = [each for each in missing if each not in adopted]
            created = _allocate(self._device, (each for each in missing if each.nbytes > _SMALL_BYTES))
            created |= _allocate(self._device, (each for each in missing if each not in created))
            with _compiling(self._device, self._launches if _total(created) > _AHEAD_BYTES else ()):
                self._make(created, scratch_bytes)
            for storage, place in (adopted | created).items():
                by_key[storage.key] = _resident[self._device][storage.key] = place
            return {storage: by_key[storage.key] for storage in self._wanted}

    def _make(self, targets: dict[Storage, Place], scratch_bytes: int) -> None:
        """Uploads or packs each constant into its place."""
        _upload(self._device, targets)
        packed = [storage for storage in targets if storage.data is None]
        for batch in _batches(packed, lambda each: _total(_sources(each)), scratch_bytes):
            stages = [stage for storage in batch for stage in (*reversed(_sources(storage)), storage)]
            places = _adopted(self._device, stages) | {storage: targets[storage] for storage in batch}
            scratch = _allocate(self._device, (stage for stage in stages if stage not in places))
            _upload(self._device, scratch)
            launches = list(dict.fromkeys(launch for stage in stages for launch in self._makers[stage]))
            self._device.execute([self._device.record(launches, places | scratch)])
            del places, scratch  # before the next batch asks for memory


@contextmanager
def _compiling(device: Device, launches: Sequence[Launch]) -> Iterator[None]:
    """Makes pipelines on another thread meanwhile. Recording makes the rest, and raises any error."""
    is_over = threading.Event()

    def compile_some() -> None:
        with suppress(Error):
            for start in range(0, len(launches), _AHEAD_LAUNCHES):
                if not is_over.is_set():
                    device.compile(launches[start : start + _AHEAD_LAUNCHES])

    if launches:
        threading.Thread(target=compile_some, name="convolt-compile").start()
    try:
        yield
    finally:
        is_over.set()


def _constants_read(launches: Iterable[Launch]) -> list[Storage]:
    storages = dict.fromkeys([view.storage for launch in launches for view in launch.reads])
    return [storage for storage in storages if storage.role is Role.CONSTANT]


def _sources(constant: Storage) -> list[Storage]:
    """What a constant is made from, such as weights before packing. They do not stay on the device."""
    return [] if constant.source is None else [constant.source, *_sources(constant.source)]


def _total(storages: Iterable[Storage]) -> int:
    return sum([aligned(storage.nbytes) for storage in storages])


def _adopted(device: Device, storages: Iterable[Storage]) -> dict[Storage, Place]:
    """Places for the large constants that a device in main memory can use where they lie."""
    if not device.shares_host_memory:
        return {}
    large = (storage for storage in storages if storage.nbytes > _SMALL_BYTES)
    return {each: Place(device.adopt(each.data.read())) for each in large if each.data is not None}


def _upload(device: Device, places: dict[Storage, Place]) -> None:
    """Sends a few at a time, so that constants which have to be read or computed are not all held at once."""
    held = [(storage.data, place) for storage, place in places.items() if storage.data is not None]
    for batch in _batches(held, lambda each: each[0].nbytes, _UPLOAD_BYTES):
        with ThreadPoolExecutor(thread_count(), "convolt-read") as pool:
            reads = [
                pool.submit(data.read).result if _is_worth_a_thread(data) else data.read for data, _ in batch
            ]
            device.execute([Upload(read(), place) for read, (_, place) in zip(reads, batch, strict=True)])


def _is_worth_a_thread(data: HostBytes) -> bool:
    return data.nbytes > _SMALL_BYTES and data.is_computed


def _batches(items: Sequence[Item], size: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    taken = 0
    for item in items:
        if batch and taken + size(item) > most:
            yield batch
            batch, taken = [], 0
        batch.append(item)
        taken += size(item)
    if batch:
        yield batch


def _allocate(device: Device, storages: Iterable[Storage]) -> dict[Storage, Place]:
    plan = plan_memory(dict.fromkeys(storages, Lifetime(0, 0)), device.max_buffer_bytes)
    buffers = [device.allocate(size) for size in plan.arena_sizes]
    return {storage: Place(buffers[slot.arena], slot.offset) for storage, slot in plan.slots.items()}
