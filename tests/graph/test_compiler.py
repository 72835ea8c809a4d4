"""What the passes, the layout choice and the lowering make of a function. Results are checked as well."""

import numpy as np
from support import uniform
from support.oracle import check

from convolt import ops
from convolt.formats.dtypes import F16, F32
from convolt.graph.layout import choose_layouts
from convolt.graph.lowering import lower
from convolt.graph.narrowing import narrowable
from convolt.graph.node import MAX_STAGES
from convolt.graph.passes import optimise
from convolt.graph.trace import TensorType, trace

X, W, B = uniform(1, 8, 6, 6), uniform(8, 8, 3, 3), uniform(8)


def steps(function, *constants, narrow=False):
    check(function, X, constants=constants)
    graph = optimise(trace(lambda x: function(ops, x, *constants), [TensorType(X.shape, F32)]).graph)
    return [
        step
        for _, step in lower(
            graph, choose_layouts(graph, narrowable(graph) if narrow else set()), lambda _: 0
        ).steps
    ]


def labels(function, *constants):
    return [step.label for step in steps(function, *constants)]


def test_bias_residual_and_activation_fuse():
    assert labels(lambda o, x, w, b: o.relu(x - o.conv2d(x, w, b, padding=1)), W, B) == [
        "conv2d+add+rsub+relu"
    ]


def test_a_result_that_is_read_twice_stays_apart():
    assert labels(lambda o, x, w: o.relu(y := o.conv2d(x, w)) * y, W) == ["conv2d", "relu+mul"]


def test_a_norm_over_channels_takes_its_activation_and_no_copy():
    def function(o, x, w, b):
        normalised = o.layer_norm(o.conv2d(x, w).permute(0, 2, 3, 1), (8,), b, b)
        return o.conv2d(o.silu(normalised.permute(0, 3, 1, 2)), w)

    assert labels(function, W, B) == ["conv2d", "layer_norm+mul+add+silu", "conv2d"]


def test_a_permuted_result_that_is_read_twice_stays_apart():
    def function(o, x, w):
        return o.relu((y := o.conv2d(x, w)).transpose(2, 3)) * y

    assert labels(function, W) == ["conv2d", "relu+mul"]


def test_joining_the_heads_after_attention_takes_no_copy():
    def function(o, x, w):
        return o.linear(o.scaled_dot_product_attention(x, x, x).transpose(1, 2).reshape(6, 48), w)

    assert labels(function, uniform(5, 48)) == ["attention", "matmul"]


def test_a_layout_carries_through_a_reshape():
    def function(o, x, w):
        tokens = o.conv2d(x, w).reshape(1, 8, 16).transpose(1, 2)
        return o.layer_norm(o.cat([tokens, tokens], 1), (8,))

    assert steps(function, W)[-1].inputs[0].is_dense


def test_a_long_chain_is_cut():
    def chain(o, x):
        for _ in range(MAX_STAGES + 1):
            x = o.tanh(x)
        return x

    assert [len(step.epilogue) for step in steps(chain)] == [MAX_STAGES, 1]


def test_batch_norm_folds_into_the_weights():
    def function(o, x, w, b, *statistics):
        return o.relu(o.batch_norm(o.conv2d(x, w, b), *statistics))

    assert labels(function, W, B, uniform(8, seed=1), B + 2, uniform(8, seed=2), -B) == ["conv2d+add+relu"]


def test_only_zero_padding_folds():
    (step,) = steps(lambda o, x, w: o.conv2d(o.pad(x, (1, 0, 0, 2)), w, padding=1), W)
    assert step.op.padding == ((1, 3), (2, 1))
    assert labels(lambda o, x, w: o.conv2d(o.pad(x, (1, 1), value=1), w), W) == ["pad", "conv2d"]
    assert labels(lambda o, x, w: o.conv2d(o.pad(x, (1, 1, 0, 0), "reflect"), w), W) == ["pad", "conv2d"]


def test_activations_are_narrow_and_channels_last_but_results_are_not():
    conv, pool, last = steps(lambda o, x, w: o.conv2d(o.max_pool2d(o.conv2d(x, w), 2, 1), w), W, narrow=True)
    for step in conv, pool:
        assert (step.output.dtype, step.output.strides[1]) == (F16, 1)
    assert last.output.dtype == F32
    assert last.output.is_dense


def test_a_dense_block_makes_no_copies():
    def block(o, x, *weights):
        features = [o.conv2d(x, weights[0], padding=1)]
        for weight in weights:
            features.append(o.relu(o.conv2d(o.cat(features, 1), weight, padding=1)))
        return features[-1]

    lowered = steps(block, *(uniform(8, 8 * count, 3, 3) for count in range(1, 5)))
    assert [step.op.name for step in lowered] == ["conv2d"] * 5
    assert len({step.output.storage for step in lowered[:-1]}) == 1


def test_views_cost_nothing():
    assert labels(lambda o, x: o.relu(x[:, 2:].permute(0, 2, 3, 1)).reshape(36, 6).transpose(0, 1)) == [
        "relu"
    ]


def test_a_graph_may_be_deeper_than_the_recursion_limit():
    def deep(o, x):
        for _ in range(1500):
            x = x.transpose(0, 1)
        return x

    check(deep, np.arange(6.0).reshape(2, 3))
