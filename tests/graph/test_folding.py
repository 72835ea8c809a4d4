"""Work on constants alone is done once, when a program is planned."""

import numpy as np
import pytest
from support import uniform

import convolt
from convolt import ops
from convolt.runtime import plan

A, B, X = uniform(6, 4), uniform(4, 5), uniform(3, 6)


def labels(program, *arguments):
    return [line.split()[0] for line in program.explain(*arguments).splitlines()[1:-2]]


@pytest.fixture
def evaluations(monkeypatch):
    graphs, evaluate = [], plan._evaluate
    monkeypatch.setattr(plan, "_evaluate", lambda graph: graphs.append(graph) or evaluate(graph))
    return graphs


def test_a_constant_subgraph_takes_no_step_and_is_computed_once(device, evaluations):
    program = convolt.compile(
        lambda x: x @ ops.tanh(ops.matmul(A, B)) + ops.exp(B[0]), device, fallback=False
    )
    assert labels(program, X) == ["matmul+add"] and evaluations == []
    for x in X, X[:2]:
        np.testing.assert_allclose(program(x), x @ np.tanh(A @ B) + np.exp(B[0]), atol=1e-5)
    assert len(evaluations) == 2


def test_a_reshape_that_has_to_copy_is_folded_too(device):
    program = convolt.compile(lambda x: x + ops.cat([A]).transpose(0, 1).reshape(-1), device)
    x = uniform(24)
    assert labels(program, x) == ["add"]
    np.testing.assert_array_equal(program(x), x + A.T.reshape(-1))


def test_constants_that_differ_only_in_their_work_stay_apart(device):
    def function(x):
        zero = ops.relu(-np.ones(6, np.float32))
        return x + ops.sin(X) * 2, x + ops.sin(X) * 3, x + ops.cos(X) * 2, x + 1 / (ops.abs(zero) * -0.0)

    expected = X + np.sin(X) * 2, X + np.sin(X) * 3, X + np.cos(X) * 2, X - np.inf
    np.testing.assert_allclose(convolt.compile(function, device)(X), expected, atol=1e-5)


def test_a_chain_with_a_reader_at_every_link_is_computed_in_one_go(evaluations):
    def function(x, o=ops):
        link = X
        for _ in range(1500):
            link = o.sin(link)
            x = x + link
        return x

    np.testing.assert_allclose(convolt.compile(function, "cpu")(X), function(X, np), rtol=1e-4)
    assert len(evaluations) == 1


def test_a_result_far_larger_than_its_sources_is_not_kept():
    column, row = uniform(4096, 1), uniform(1, 4096)
    program = convolt.compile(lambda x: x @ (ops.exp(column) * row), "cpu")
    assert labels(program, uniform(1, 4096)) == ["mul", "matmul"]


def test_a_function_of_constants_alone_runs_on_its_device(gpu):
    assert labels(convolt.compile(lambda: ops.exp(A), gpu)) == ["exp"]
