"""At f16 on a GPU, an attention's scale folds into the layer that makes its queries."""

import math

import pytest
from support import nmse, uniform
from support.gpu import planned, restricted
from support.oracle import reference

import convolt
from convolt import ops
from convolt.formats.dtypes import F32
from convolt.graph.definitions.attention import Attention
from convolt.graph.passes import fold_attention_scales, optimise
from convolt.graph.trace import TensorType, trace

ARRAYS = uniform(40, 48), uniform(48, 48, seed=1), uniform(2, 70, 24, seed=2)


def attention(o, x, weight, keys, scale=0.2, mask=None, reuses_queries=False):
    queries = o.linear(x, weight).reshape(40, 2, 24).transpose(0, 1)
    mixed = o.scaled_dot_product_attention(queries, keys, keys, mask, scale=scale)
    return mixed + queries if reuses_queries else mixed


def scale_left(function):
    graph = trace(function, [TensorType(each.shape, F32) for each in ARRAYS]).graph
    nodes = fold_attention_scales(optimise(graph)).nodes()
    (scale,) = (node.op.scale for node in nodes if isinstance(node.op, Attention))
    return scale


def test_the_result_is_the_same(gpu):
    assert scale_left(lambda *given: attention(ops, *given)) == math.log(2)
    result = convolt.compile(lambda *given: attention(ops, *given), gpu, "f16", fallback=False)(*ARRAYS)
    assert nmse(result, reference(attention, *ARRAYS)) < 1e-6


@pytest.mark.parametrize("gains", [False, True])
def test_it_folds_only_for_a_kernel_that_gains(gpu, gains):
    device = restricted(gpu, lambda kernel: gains or kernel.family != "attention_registers")
    if gains and not device.folds_attention_scales:
        pytest.skip("this device lacks VK_NV_cooperative_matrix2")
    shapes = (each.shape for each in ARRAYS)
    launches = planned(device, lambda *given: attention(ops, *given), *shapes, precision="f16")
    assert any(launch.constants.get("STAGE_0") for launch in launches) == gains


@pytest.mark.parametrize(
    "settings", [{"scale": 1}, {"scale": 1e-3}, {"mask": uniform(40, 70)}, {"reuses_queries": True}]
)
def test_it_stays_where_it_would_do_harm_or_no_good(settings):
    assert scale_left(lambda *given: attention(ops, *given, **settings)) == settings.get("scale", 0.2)
