"""Graphs that were recorded in real programs: the small ones against ggml, the large ones by their plans."""

import pytest
from support import nmse, shared_data
from support.ggml_program import HostGraph, Replay, ggml

from convolt.frontends.ggml.engine import Engine

SMALL = ["small-sd-vae-decode", "small-wan-vae-decode", "small-sd-unet", "small-wan-dit"]


def recorded(name):
    return Replay(ggml()[0], shared_data(f"ggml-graphs/{name}.json.gz"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_small_graph_matches_ggml(device, name):
    replay, engine = recorded(name), Engine(device, None, None, fallback=False)
    replay.load(ggml()[1])
    try:
        expected = replay.run(0)[0].copy()
        host = HostGraph(replay.graph, replay.addresses("weight"))
        result, _ = replay.run(0, lambda _: host.compute_with(engine))
    finally:
        replay.unload()
    assert nmse(result, expected) < 1e-4
    assert engine.report()["repeats_at_f32"] == 0
