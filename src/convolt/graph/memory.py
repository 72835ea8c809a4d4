"""The memory planner: from lifetimes to offsets in a few arenas."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from convolt.graph.view import Storage

ALIGNMENT = 256

# Stretches of an arena that neither touch nor overlap, in order: a start, its end, the next start and so on.
_Stretches = list[int]


class Lifetime(NamedTuple):
    first: int
    last: int  # inclusive


class Slot(NamedTuple):
    arena: int
    offset: int


@dataclass(frozen=True)
class MemoryPlan:
    arena_sizes: tuple[int, ...]
    slots: Mapping[Storage, Slot]

    @property
    def nbytes(self) -> int:
        return sum(self.arena_sizes)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def plan_memory(lifetimes: Mapping[Storage, Lifetime], arena_limit: int, guard: int = 0) -> MemoryPlan:
    """Places the largest storages first, each in the lowest gap that is free for its whole life.

    `guard` bytes stay unused before and after every storage. Only a storage that alone exceeds
    `arena_limit` makes an arena larger than that.
    """
    leaves = 1 << max((life.last for life in lifetimes.values()), default=0).bit_length()
    arenas: list[_Arena] = []
    slots: dict[Storage, Slot] = {}
    periods_of = {life: _periods(life, leaves) for life in set(lifetimes.values())}
    longest = min(map(min, periods_of.values()), default=1)
    for storage in sorted(lifetimes, key=attrgetter("nbytes"), reverse=True):
        size = aligned(storage.nbytes or 1) + 2 * guard
        periods = periods_of[lifetimes[storage]]
        for index, arena in enumerate(arenas):  # noqa: B007
            offset = arena.lowest_gap(size, periods)
            if offset + size <= arena_limit:
                break
        else:
            index, offset = len(arenas), 0
            arenas.append(_Arena(longest))
        arenas[index].take(offset, offset + size, periods)
        slots[storage] = Slot(index, offset + guard)
    return MemoryPlan(tuple(arena.nbytes for arena in arenas), slots)


class _Arena:
    """Knows what is taken when, so that placing a storage does not have to look at all the others.

    Time is a binary tree of periods: period 1 is the whole run, and the halves of period `p` are `2p` and
    `2p + 1`. A lifetime is a few whole periods. None is longer than `longest`, so the tree ends there.
    """

    def __init__(self, longest: int) -> None:
        self.nbytes = 0
        self._top = 1 << longest.bit_length() - 1  # the first period of that length
        self._throughout: dict[int, _Stretches] = defaultdict(list)  # by lifetimes that have this very period
        self._within: dict[int, _Stretches] = defaultdict(list)  # by those, and by any with a part of it

    def lowest_gap(self, size: int, periods: list[int]) -> int:
        taken, top, within, throughout = [], self._top, self._within, self._throughout
        for period in periods:
            if period in within:
                taken.append(within[period])
            while (period := period >> 1) >= top:
                if period in throughout:
                    taken.append(throughout[period])
        offset, before = 0, -1
        while offset != before:
            before = offset
            for stretches in taken:
                at = bisect_right(stretches, offset) // 2 * 2  # the first stretch that ends after it
                while at < len(stretches) and stretches[at] < offset + size:
                    offset, at = stretches[at + 1], at + 2
        return offset

    def take(self, start: int, end: int, periods: list[int]) -> None:
        self.nbytes = max(self.nbytes, end)
        for period in periods:
            _add(self._throughout[period], start, end)
            while period >= self._top and _add(self._within[period], start, end):
                period >>= 1


def _periods(life: Lifetime, leaves: int) -> list[int]:
    """The fewest periods that make up a lifetime, in a tree with so many single moments."""
    periods = []
    start, stop = leaves + life.first, leaves + life.last + 1
    while start < stop:
        if start % 2:
            periods.append(start)
        if stop % 2:
            periods.append(stop - 1)
        start, stop = (start + 1) // 2, stop // 2
    return periods


def _add(stretches: _Stretches, start: int, end: int) -> bool:
    """Merges a stretch in, and returns whether that changed anything."""
    if not stretches:
        stretches += start, end
        return True
    low, high = bisect_left(stretches, start), bisect_right(stretches, end)
    merged = [start] * (1 - low % 2) + [end] * (1 - high % 2)
    if stretches[low:high] == merged:
        return False
    stretches[low:high] = merged
    return True
