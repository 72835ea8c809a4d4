"""The way into the compiler: a graph in, a plan out, bind, run."""

import pickle

import numpy as np
import pytest
from support import uniform

import convolt
from convolt import ops
from convolt.formats.dtypes import F32
from convolt.graph.trace import TensorType, trace
from convolt.runtime.devices import open_device
from convolt.runtime.placement import Declined
from convolt.runtime.plan import plan_graph
from convolt.runtime.workspace import Workspace


def graph_of(function, *shapes):
    return trace(function, [TensorType(shape, F32) for shape in shapes]).graph


def test_a_plan_is_bound_and_run_into_given_memory(device):
    workspace, x = Workspace(open_device(device)), uniform(3, 5)
    workspace.bind("key", plan_graph(graph_of(lambda x: (x * 2, x + 1), x.shape), workspace.device, "f32"))
    for _ in range(3):  # later calls take another path
        given = x.copy()
        doubled, shifted = workspace.find("key").run([given], into=[given])
        assert doubled is given
        np.testing.assert_array_equal([doubled, shifted], [x * 2, x + 1])
    workspace.forget("key")
    assert workspace.find("key") is None


def test_a_refusal_names_the_nodes_of_the_graph_that_was_given(device):
    graph = graph_of(lambda x: (ops.cast(ops.relu(x + 1), "q4_K"), x * 2), (2, 256))
    with pytest.raises(Declined, match="declines copy") as caught:
        plan_graph(graph, open_device(device), "f32")
    assert list(caught.value.reasons) == [graph.outputs[0]]
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), convolt.UnsupportedError)


def test_equal_layers_are_selected_once_and_keep_their_own_weights(device, monkeypatch):
    weights = [uniform(16, 16, 3, seed=seed) / 4 for seed in range(20)]

    def function(x, layers=weights):
        for weight in layers:
            x = ops.tanh(ops.conv1d(x, weight, padding=1))
        return x

    opened, selected = open_device(device), []
    select = opened.select
    monkeypatch.setattr(opened, "select", lambda step, *rest: selected.append(step) or select(step, *rest))
    x = uniform(1, 16, 9)
    result = convolt.compile(function, device)(x)
    assert len(selected) == 3  # the first layer, the last, and those between
    for weight in weights:
        x = convolt.compile(lambda x, weight=weight: function(x, [weight]), "cpu")(x)
    np.testing.assert_allclose(result, x, atol=1e-4)


def test_steps_that_differ_in_which_operands_are_one_are_told_apart(device):
    x, y = uniform(4, 4), uniform(4, 4, seed=1)
    results = convolt.compile(lambda x, y: (x @ x, x @ y, y @ y, 1 / (x * 0.0), 1 / (x * -0.0)), device)(x, y)
    infinities = np.copysign(np.inf, x)
    np.testing.assert_allclose(results, [x @ x, x @ y, y @ y, infinities, -infinities], atol=1e-5)


@pytest.mark.parametrize("shape", [(7,), (300, 500), (2100, 4100)], ids=["mapped", "staged", "in pieces"])
def test_repeated_calls_give_fresh_and_right_results_at_any_size(gpu, shape):
    program = convolt.compile(lambda x, y: (x + y, x * 2), gpu)
    y = uniform(*shape[::-1]).T  # strided
    inputs = [y * factor for factor in (1, 2, 3, 4)]
    for x, results in zip(inputs, [program(np.ascontiguousarray(x), y) for x in inputs], strict=True):
        assert np.array_equal(results[0], x + y) and np.array_equal(results[1], x * 2)
