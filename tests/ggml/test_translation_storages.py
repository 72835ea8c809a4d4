"""Views, in-place ops and caches: what the program can read afterwards is what ggml's CPU backend leaves."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ggml_program import assert_matches_ggml, fields_of


def in_place_under_a_view(g):
    x = g.exp(g.input(8, 6))
    early = g.view_2d(x, 4, 3, 32, 40)
    return [g.cont(early), g.scale_inplace(x, 3.0), g.sqr(early)]


def in_place_on_a_part(g):
    x = g.exp(g.input(8, 6))
    return [g.neg_inplace(g.view_1d(x, 16, 32)), g.sqr(x)]


def whisper_encoder(g):
    """Each layer fills most of one cache, and attends over all of it."""
    x, keys, results = g.input(16, 5), g.cache(16 * 8), []
    for _ in range(2):
        results.append(g.cpy(g.mul_mat(g.weight(16, 16), x), g.view_1d(keys, 16 * 5, 0)))
        heads = g.view_3d(keys, 8, 8, 2, 64, 32, 0)
        query = g.permute(g.reshape_3d(x, 8, 2, 5), 0, 2, 1, 3)
        x = g.reshape_2d(g.flash_attn_ext(query, heads, heads, None, 0.3, 0.0, 0.0), 16, 5)
        results.append(x)
    return results


def columns_of_a_cache(g):
    cache = g.cache(10, 6, type="f16")
    return g.cpy(g.transpose(g.input(6, 3)), g.view_2d(cache, 3, 6, 20, 8))


def overlapping_writes(g):
    cache = g.cache(10, 6)
    first, second = g.view_2d(cache, 4, 3, 40, 4), g.view_2d(cache, 5, 4, 40, 52)
    return [g.cpy(g.input(4, 3), first), g.cpy(g.input(20), second), g.sqr(cache)]


def rows_of_a_quantised_cache(g):
    cache = g.cache(64, 6, type="q8_0")
    return [g.cpy(g.input(64, 2), g.view_2d(cache, 64, 2, 68, 136)), g.cast(cache, 0)]


def merged_weight(g):
    weight = g.weight(8, 8)
    before = g.mul_mat(weight, g.input(8, 3))
    return [before, g.add_inplace(weight, g.input(8, 8)), g.mul_mat(weight, before)]


CASES = {
    **{
        each.__name__: each
        for each in (
            in_place_under_a_view,
            in_place_on_a_part,
            whisper_encoder,
            columns_of_a_cache,
            overlapping_writes,
            rows_of_a_quantised_cache,
            merged_weight,
        )
    },
    "an input changed in place": lambda g: g.exp(g.scale_inplace(g.input(8, 6), 2.0)),
    "a permuted target": lambda g: g.cpy(g.input(4, 6, 5), g.permute(g.cache(6, 5, 4), 1, 2, 0, 3)),
    "a view as the result": lambda g: g.view_2d(g.exp(g.input(8, 6)), 3, 2, 32, 36),
    "a small view of a cache": lambda g: g.exp(g.view_2d(g.cache(40, 30), 3, 2, 320, 44)),
    "overlapping rows": lambda g: g.cont(g.view_2d(g.exp(g.input(30)), 6, 3, 16, 4)),
    "rows that straddle": lambda g: g.cont(g.view_2d(g.cont(g.transpose(g.input(5, 7))), 4, 5, 24, 8)),
    "a copy of a weight": lambda g: g.cont(g.transpose(g.weight(5, 7))),
    "the same value twice": lambda g: [x := g.exp(g.input(5, 7)), g.cont(x), g.cont(x)],
    "operands cut differently": lambda g: g.add(
        *(g.reshape_1d(g.cont(g.transpose(g.exp(g.input(*ne)))), 6) for ne in [(2, 3), (3, 2)])
    ),
    "an empty node": lambda g: [g.exp(x := g.input(5, 7)), g.exp(g.view_2d(x, 5, 0, 20, 0))],
}


@pytest.mark.parametrize("name", CASES)
def test_the_program_reads_what_it_would_have(device, name):
    assert_matches_ggml(CASES[name], device)


def _shapes_of(size):
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    return [
        (*ne, size // math.prod(ne))
        for ne in itertools.product(divisors, repeat=3)
        if size % math.prod(ne) == 0
    ]


def _random_step(g, x, random):
    """Returns a dense tensor, made from this one by one of the moves that programs chain."""
    ne, nb = np.array(fields_of(x).ne), np.array(fields_of(x).nb)
    match random.integers(7):
        case 0:
            return g.cont(g.permute(x, *random.permutation(4).tolist()))
        case 1:
            shapes = _shapes_of(int(ne.prod()))
            return g.reshape_4d(x, *shapes[random.integers(len(shapes))])
        case 2:
            kept = random.integers((ne + 1) // 2, ne + 1)
            offset = int(random.integers(0, ne - kept + 1) @ nb)
            return g.cont(g.view_4d(x, *kept.tolist(), *nb[1:].tolist(), offset))
        case 3:
            return g.repeat_4d(x, *(ne * (1 + (np.arange(4) == random.integers(4)))).tolist())
        case 4:
            tile = [int(random.choice([n for n in range(1, length + 1) if length % n == 0])) for length in ne]
            return g.sub(x, g.input(*tile))
        case 5:
            other = g.cont(g.permute(g.tanh(g.input(*ne[[1, 2, 0, 3]].tolist())), 1, 2, 0, 3))
            return g.concat(x, other, int(random.integers(4))) if random.integers(2) else g.sub(other, x)
    return g.scale_inplace(g.cont(x), 0.5)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_any_chain_of_views_and_arithmetic_matches_ggml(seed):
    def build(g):
        random = np.random.default_rng(seed)
        x = g.tanh(g.input(4, 3, 2, 2))
        for _ in range(6):
            x = _random_step(g, x, random)
        return g.exp(x)

    assert_matches_ggml(build, "cpu")
