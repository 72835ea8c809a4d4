import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from convolt.graph.memory import ALIGNMENT, Lifetime, aligned, plan_memory
from convolt.graph.view import Storage

storages = st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 10), st.integers(0, 5)), max_size=25)


@given(storages, st.sampled_from([4096, 10_000, 2**40]), st.sampled_from([0, 256]))
def test_live_storages_never_overlap(specs, limit, guard):
    lives = {Storage(size): Lifetime(first, first + length) for size, first, length in specs}
    plan = plan_memory(lives, limit, guard)
    for storage in lives:
        arena, offset = plan.slots[storage]
        assert offset % ALIGNMENT == 0
        assert guard <= offset <= plan.arena_sizes[arena] - storage.nbytes - guard
    for a, b in itertools.combinations(lives, 2):
        together = lives[a].first <= lives[b].last and lives[b].first <= lives[a].last
        if together and plan.slots[a].arena == plan.slots[b].arena:
            low, high = sorted([a, b], key=lambda storage: plan.slots[storage].offset)
            assert plan.slots[low].offset + low.nbytes + guard <= plan.slots[high].offset
    for arena, size in enumerate(plan.arena_sizes):
        largest = max(storage.nbytes for storage, slot in plan.slots.items() if slot.arena == arena)
        assert size <= max(limit, aligned(largest) + 2 * guard)


def test_a_chain_needs_two_storages_worth():
    lives = {Storage(1024): Lifetime(step, step + 1) for step in range(20)}
    assert plan_memory(lives, 2**40).nbytes == 2048


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 40), st.integers(0, 20)), max_size=40))
def test_each_storage_takes_the_lowest_gap_that_the_larger_ones_leave(specs):
    lives = {Storage(size): Lifetime(first, first + length) for size, first, length in specs}
    plan = plan_memory(lives, 2**40)
    taken = np.zeros((61, 1000), bool)  # by moment and by unit of alignment
    for storage in sorted(lives, key=lambda storage: -storage.nbytes):
        moments, units = (
            slice(lives[storage].first, lives[storage].last + 1),
            aligned(storage.nbytes) // ALIGNMENT,
        )
        lowest = next(at for at in itertools.count() if not taken[moments, at : at + units].any())
        assert plan.slots[storage].offset == lowest * ALIGNMENT
        taken[moments, lowest : lowest + units] = True
