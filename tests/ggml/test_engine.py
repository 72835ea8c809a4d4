"""The engine: replays, fallback to the host, decoders, overflow at f16, and memory limits."""

import numpy as np
import pytest
from support import uniform
from support.ggml_program import SmallGraph, assert_same_values, fields_of
from support.gpu import restricted

from convolt import OutOfMemoryError, UnsupportedError, UsageError
from convolt.frontends.ggml.engine import GraphEngine


def engine_on(device, precision="f32", max_memory=None, fallback=True):
    return GraphEngine(device, precision, max_memory, fallback)


def layer(g):
    return g.tanh(g.mul_mat(g.weight(16, 16), g.input(16, 12)))


def counts(engine):
    return tuple(engine.report()[name] for name in ("graphs", "nodes_on_device", "nodes_on_host"))


def test_a_graph_seen_before_is_replayed_on_its_new_inputs(device):
    leaves = []
    graph = SmallGraph(lambda g: leaves.append(g.input(16, 12)) or g.mul_mat(g.weight(16, 16), leaves[0]))
    engine = engine_on(device)
    for seed in range(3):
        graph.hold(leaves[0], uniform(12, 16, seed=seed + 10))
        assert_same_values(graph.on(engine), graph.on_ggml())
    assert (graph.host.descriptions, engine.report()["graphs_planned"], counts(engine)) == (1, 1, (3, 3, 0))
    assert graph.host.uploaded == {graph.host.index_of(graph.kept[0])}


def test_a_weight_with_a_new_version_is_uploaded_again(device):
    graph, engine = SmallGraph(layer), engine_on(device)
    graph.on(engine)
    graph.hold(graph.kept[0], uniform(16, 16, seed=10))
    graph.host.mark_written(graph.host.index_of(graph.kept[0]))
    assert_same_values(graph.on(engine), graph.on_ggml())


@pytest.mark.parametrize("op", ["neg_inplace", "floor_inplace"])  # on the device, and on the host
def test_a_weight_that_a_node_writes_gets_a_new_version(op):
    graph = SmallGraph(lambda g: getattr(g, op)(g.weight(16, 16)))
    assert_same_values(graph.on(engine_on("cpu")), graph.on_ggml())
    assert (graph.host.versions, graph.host.uploaded) == ({graph.host.index_of(graph.kept[0]): 1}, set())


def test_forgetting_weights_frees_the_device_and_graphs_still_run(gpu):
    device = restricted(gpu)
    graph, engine = SmallGraph(layer), engine_on(device)
    graph.on(engine)
    assert device._ledger.nbytes > 0
    engine.forget_weights()
    assert device._ledger.nbytes == 0
    assert_same_values(graph.on(engine), graph.on_ggml())


def test_declined_nodes_run_on_the_host_in_contiguous_ranges(device):
    def build(g):
        x = layer(g)
        y = g.cumsum(g.reshape_2d(g.cumsum(g.scale_inplace(g.exp(x), 2.0)), 12, 16))
        return g.add(g.sin(g.reshape_2d(y, 16, 12)), x)

    graph, engine = SmallGraph(build), engine_on(device)
    for _ in range(2):
        assert_same_values(graph.on(engine), graph.on_ggml(), 1e-7)
    assert graph.host.host_ranges == [range(4, 7)] * 2
    assert counts(engine) == (2, 12, 4)
    assert engine.report()["declines"] == {"CUMSUM: convolt has no such op": 4}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda g: g.sum(g.transpose(g.input(6, 5))), "only for rows without gaps"),
        (lambda g: g.cast(g.input(32, 3, type="f16"), 8), "round 16-bit floats to blocks"),
    ],
)
def test_what_ggml_leaves_open_is_left_to_it(build, reason):
    SmallGraph(build).on(engine := engine_on("cpu"))
    assert [reason in each for each in engine.report()["declines"]] == [True]


def test_a_node_that_no_kernel_takes_runs_on_the_host(gpu):
    graph = SmallGraph(lambda g: g.exp(g.soft_max(layer(g))))
    engine = engine_on(restricted(gpu, lambda kernel: kernel.family != "softmax"))
    assert_same_values(graph.on(engine), graph.on_ggml())
    assert counts(engine) == (1, 3, 1)
    assert [reason.split(":")[0] for reason in engine.report()["declines"]] == ["SOFT_MAX"]


def test_many_stretches_are_each_planned_once():
    def build(g):
        x = g.input(4, 3)
        for _ in range(40):
            x = g.cumsum(g.sin(g.mul(x, g.weight(4))))
        return x

    graph, engine = SmallGraph(build), engine_on("cpu")
    graph.on(engine)
    graph.host.uploaded.clear()
    assert_same_values(graph.on(engine), graph.on_ggml(), 1e-8)
    assert not graph.host.uploaded


def test_without_fallback_a_declined_node_is_an_error_and_nothing_runs():
    graph = SmallGraph(lambda g: g.cumsum(layer(g)))
    with pytest.raises(UnsupportedError, match="declines CUMSUM: convolt has no such op"):
        graph.on(engine_on("cpu", fallback=False))
    assert not graph.host.host_ranges


def with_parameter(g):
    fields_of(result := g.norm(g.input(8, 3), 1e-5)).params[3] = 1
    return result


def with_operand(g):
    fields_of(result := g.norm(g.input(8, 3), 1e-5)).src[5] = g.input(8).value
    return result


def with_other_shape(g):
    fields_of(result := g.pool_2d(g.input(8, 8), 0, 2, 2, 2, 2, 0.0, 0.0)).params[3] = 3
    return result


@pytest.mark.parametrize(
    ("build", "is_supported"),
    [
        (lambda g: g.norm(g.input(8, 3), 1e-5), True),
        (lambda g: g.mul_mat(g.weight(64, 3, type="q4_0"), g.input(64, 2)), True),
        (lambda g: g.transpose(g.input(8, 3)), True),
        (lambda g: g.cumsum(g.input(8, 3)), False),
        (lambda g: g.cast(g.input(256, 3), 12), False),  # there is no quantiser for q4_K
        (lambda g: g.cast(g.input(8, 3), 28), False),  # or any f64
        (with_parameter, False),
        (with_operand, False),
        (with_other_shape, False),
    ],
)
def test_support_is_what_would_be_planned(device, build, is_supported):
    assert engine_on(device).supports(SmallGraph(build).host.description) == is_supported


def test_support_covers_the_check_for_overflow(gpu):
    """Copying blocks takes no decoder, but averaging the copy at f16 does."""
    graph = SmallGraph(lambda g: g.cont(g.cache(64, 3, type="q8_0")))
    device = restricted(gpu, lambda kernel: kernel.family != "read_rows")
    answers = [engine_on(device, precision).supports(graph.host.description) for precision in ("f32", "f16")]
    assert answers == [True, False]


def decoder(g, tokens, masked):
    cache, x = g.cache(16 * 40), g.mul_mat(g.weight(16, 16), g.input(16, tokens))
    stored = g.cpy(x, g.view_1d(cache, 16 * tokens, 64 * 3))
    scores = g.mul_mat(g.view_2d(cache, 16, 3 + tokens, 64, 0), x)
    return [stored, g.soft_max_ext(scores, g.input(3 + tokens, tokens) if masked else None, 1.0, 0.0)]


@pytest.mark.parametrize(("tokens", "masked", "on_host"), [(1, False, 4), (20, True, 4), (20, False, 0)])
def test_a_decoder_goes_to_the_host_unplanned_and_an_encoder_does_not(tokens, masked, on_host):
    graph, engine = SmallGraph(lambda g: decoder(g, tokens, masked)), engine_on("cpu")
    assert_same_values(graph.on(engine), graph.on_ggml())
    assert counts(engine) == (1, 4 - on_host, on_host)
    assert engine.report()["graphs_planned"] == (on_host == 0)


def test_a_decoder_that_sets_rows_of_its_cache_goes_to_the_host():
    def build(g):
        x, rows = g.mul_mat(g.weight(16, 16), g.input(16, 2)), g.input(2, type="i32", values=[3, 4])
        return g.mul_mat(g.set_rows(g.cache(16, 40), x, rows), x)

    graph, engine = SmallGraph(build), engine_on("cpu")
    assert_same_values(graph.on(engine), graph.on_ggml())
    assert counts(engine) == (1, 0, 3)


def test_a_copy_into_a_whole_tensor_is_no_sign_of_a_decoder():
    graph, engine = (
        SmallGraph(lambda g: g.mul_mat(g.cpy(g.exp(g.input(16, 12)), g.cache(16, 12)), g.input(16))),
        engine_on("cpu"),
    )
    assert_same_values(graph.on(engine), graph.on_ggml())
    assert counts(engine) == (1, 3, 0)


def overflowing(g, x):
    large = g.mul_mat(g.weight(16, 16, values=uniform(16, 16) * 6e4), x)
    return g.rms_norm(large, 1e-6)


OVERFLOWS = {
    "apart": lambda g: overflowing(g, g.input(16, 12)),
    "over its input": lambda g: g.cpy(overflowing(g, x := g.cache(16, 12)), x),
    "over a small input": lambda g: g.cpy(
        g.repeat(overflowing(g, g.view_2d(x := g.cache(16, 60), 16, 12, 64, 0)), x), x
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_at_f16_is_computed_again_and_stays_at_f32(gpu, name, caplog):
    graph, engine = SmallGraph(OVERFLOWS[name]), engine_on(gpu, "f16")
    for _ in range(2):
        assert_same_values(graph.on(engine), graph.on_ggml())
    assert engine.report()["repeats_at_f32"] == 1
    assert ["not finite at f16" in message for message in caplog.messages] == [True]


def test_a_memory_limit_gives_a_clear_error_and_the_engine_goes_on(device):
    engine = engine_on(device, max_memory=2**16)
    with pytest.raises(OutOfMemoryError, match=r"this needs \d+ bytes .* the memory limit is 64"):
        SmallGraph(lambda g: g.exp(g.input(300, 300))).on(engine)
    small = SmallGraph(layer)
    assert_same_values(small.on(engine), small.on_ggml())


def test_a_row_outside_its_table_is_an_error():
    graph = SmallGraph(lambda g: g.get_rows(g.weight(8, 4), g.input(2, type="i32", values=np.array([1, 4]))))
    with pytest.raises(UsageError, match="index 4 is outside a table of 4 rows"):
        graph.on(engine_on("cpu"))
