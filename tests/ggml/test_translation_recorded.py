"""Graphs that were recorded in real programs: the small ones against ggml, the large ones by their plans."""

import functools
from collections import Counter

import pytest
from support import nmse, shared_data
from support.ggml_program import HostGraph, Replay, ggml, plan_of
from support.gpu import restricted

from convolt.backends.gpu.pacing import Pace
from convolt.frontends.ggml.engine import GraphEngine

SMALL = ["small-sd-vae-decode", "small-wan-vae-decode", "small-sd-unet", "small-wan-dit"]

# The most steps that each takes, and of those the most that only move elements or map them one by one.
STEPS = {
    "esrgan-tile": (351, 0),
    "gemma-3-tower": (248, 0),
    "sd-unet": (442, 19),
    "sd-unet-flash": (442, 19),
    "sd-vae-decode": (71, 0),
    "sd-vae-decode-direct": (71, 0),
    "umt5": (290, 24),
    "wan-dit-flash": (737, 99),
    "wan-vae-decode": (231, 25),
    "wan-vae-decode-81-frames": (2300, 852),
}


def recorded(name):
    replay = Replay(ggml()[0], shared_data(f"ggml-graphs/{name}.json.gz"))
    return replay, HostGraph(replay.graph, replay.addresses("weight"))


def result_of(name, engine=None):
    replay, host = recorded(name)
    replay.load(ggml()[1])
    try:
        return replay.run(0, engine and (lambda _: host.compute_with(engine)))[0]
    finally:
        replay.unload()


on_ggml = functools.cache(result_of)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_small_graph_matches_ggml(device, name):
    engine = GraphEngine(device, None, None, fallback=False)
    assert nmse(result_of(name, engine), on_ggml(name)) < 1e-4
    assert engine.report()["repeats_at_f32"] == 0


@pytest.mark.parametrize("name", STEPS)
def test_a_large_graph_is_fused_and_needs_under_6_gib_besides_its_weights(gpu, name):
    large_gpu = restricted(gpu, max_buffer_bytes=2**32)
    large_gpu.pace = Pace.of("discrete", 128)
    plan = plan_of(recorded(name)[1].description, large_gpu)
    ops = Counter(placed.step.op.name for placed in plan.placement.steps)
    most, most_moves = STEPS[name]
    assert ops.total() <= most
    assert ops["copy"] + ops["pad"] + ops["interpolate"] <= most_moves
    assert ops["im2col"] == ops["softmax"] == 0
    assert plan.footprint().working < 6 * 2**30
