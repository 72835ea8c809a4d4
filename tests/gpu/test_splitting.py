"""Steps that are too large or too long for one launch run in parts, with the same result."""

import numpy as np
import pytest
from support import uniform
from support.gpu import planned, restricted, run_watched
from support.step_errors import allowed_error
from support.steps import KINDS, random_step, run_step

import convolt
from convolt import ops
from convolt.backends.base import Refusal
from convolt.backends.gpu.launch import reach
from convolt.backends.gpu.pacing import Pace
from convolt.formats.dtypes import F16, F32
from convolt.graph.parts import halvings
from convolt.graph.trace import TensorType
from convolt.runtime.devices import open_device


class Halving:
    """Makes a device run each step as the halves on one of its axes, each halved again."""

    def __init__(self, device, monkeypatch):
        self.choice, self.cuts, self._select = 0, 0, device.select
        monkeypatch.setattr(device, "select", self.select)

    def select(self, step, precision, depth=0):
        options = [halves for _, halves in halvings(step)]
        if depth == 2 or not options or self.choice is None:
            return self._select(step, precision)
        self.cuts += 1
        halves = options[self.choice % len(options)]
        return [launch for half in halves for launch in self.select(half, precision, depth + 1)]


@pytest.mark.slow("conv_transpose")
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"from_pixels", "to_pixels", "scatter_rows"}))
def test_halves_on_any_axis_make_up_the_whole(kind, gpu, monkeypatch):
    """Only a GPU takes the parts of a transposed convolution."""
    device = restricted(gpu) if kind == "conv_transpose" else type(open_device("cpu"))()
    halving = Halving(device, monkeypatch)
    for seed in range(8 if kind == "conv_transpose" else 40):
        step, memory = random_step(kind, f"halves {seed}")
        try:
            expected = run_step(open_device("cpu"), step, memory)
        except Refusal:
            continue
        for halving.choice in range(len(step.output.shape)):
            difference = abs(run_step(device, step, memory) - expected)
            assert (difference <= allowed_error(step, expected, "f32")).all(), (seed, halving.choice, step)
    assert halving.cuts


WEIGHT = uniform(8, 8, 3, 3)
LARGE = {
    "elementwise": lambda x: ops.tanh(x) * x[:, :1] + 1,
    "convolutions": lambda x: ops.conv2d(ops.conv2d(x, WEIGHT, padding=1), WEIGHT, stride=2) + 1,
    "pooling": lambda x: ops.max_pool2d(ops.conv2d(x, WEIGHT), 2),
    "im2col": lambda x: ops.im2col(x, 3, padding=1),
    "matmul": lambda x: ops.linear(x.reshape(-1, 48), uniform(20, 48)),
}


@pytest.mark.parametrize("name", LARGE)
def test_tensors_past_the_index_limit_run_in_parts(gpu, name):
    x, limit = uniform(1, 8, 40, 48), 2**13
    small = restricted(gpu, max_index=limit)
    assert x.size > limit
    (result,), _ = run_watched(small, LARGE[name], x)
    np.testing.assert_allclose(result, convolt.compile(LARGE[name], "cpu")(x), atol=1e-4)
    assert max(map(reach, views_of(planned(small, LARGE[name], x.shape)))) <= limit


def views_of(launches):
    return [view for launch in launches for view in launch.reads + launch.writes]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 64, 2048, 2048), "f16"), ((1, 96, 4, 720, 1280), "f16"), ((1, 64, 1400, 1400), "f32")],
    ids=["elements over 2^31", "elements over 2^32", "bytes over 2^32"],
)
def test_no_launch_reaches_past_32_bits(gpu, shape, dtype):
    device = restricted(gpu, max_buffer_bytes=2**40)
    device.pace = Pace(1e18, 1e18)
    launches = planned(device, lambda x: ops.im2col(x, 3, padding=1, dtype=dtype), shape)
    assert sum(launch.writes[0].size for launch in launches) == np.prod(shape) * 3 ** (len(shape) - 2)
    for view in views_of(launches):
        start, end = view.byte_range
        assert end - start < 2**32 and (end - start) // view.dtype.block_bytes < 2**31


HUGE = {
    "conv2d": lambda x: ops.conv2d(ops.relu(ops.conv2d(x, WEIGHT, padding=1)), WEIGHT, padding=1) + x,
    "depthwise": lambda x: ops.conv2d(x, WEIGHT[:, :1], groups=8),
    "transposed": lambda x: ops.conv_transpose2d(x[..., ::2, ::2], WEIGHT, stride=2),
    "pool, pad and resize": lambda x: ops.interpolate(
        ops.max_pool2d(ops.pad(ops.conv2d(x, WEIGHT), (1, 1, 1, 1), "reflect"), 2),
        scale_factor=2,
        mode="bilinear",
    ),
    "norms": lambda x: ops.mean(ops.softmax(ops.layer_norm(ops.group_norm(x, 4), x.shape[-1:]), 1), -1),
    "matmul": lambda x: ops.linear(x.reshape(-1, 64), uniform(64, 64)),
    "attention": lambda x: ops.scaled_dot_product_attention(*[x.reshape(-1, 8, 64, 32)] * 3),
    "quantise": lambda x: ops.cast(x, "q8_0"),
}


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", HUGE)
def test_one_image_of_over_2_to_the_31_elements_is_accepted(gpu, name, precision):
    device = restricted(gpu, max_buffer_bytes=2**40)
    device.pace = Pace(1e18, 1e18)
    launches = planned(device, HUGE[name], (1, 8, 17024, 17024), precision=precision)
    assert max(view.storage.nbytes for view in views_of(launches)) > 2**33
    assert max(map(reach, views_of(launches))) < 2**31 and len(launches) < 300


def test_what_no_cut_makes_small_enough_is_declined(gpu):
    program = convolt.compile(
        lambda x: ops.softmax(x, 0), restricted(gpu, max_buffer_bytes=2**40), fallback=False
    )
    with pytest.raises(convolt.UnsupportedError, match="too large for 32-bit indices"):
        program.explain(np.broadcast_to(np.float32(0), 2**31))


def test_seven_seconds_of_one_convolution_are_planned_as_short_submissions(gpu):
    device, weight = restricted(gpu), np.zeros((4096, 256, 4, 4), np.float16)
    device.pace = Pace(20e9, 20e9, budget=0.5)
    launches = planned(device, lambda x: ops.conv2d(x, weight), (16, 256, 19, 19), dtype=F16)
    seconds = [launch.seconds for launch in launches if not launch.is_setup]
    assert 6.8 < sum(seconds) < 7.0
    assert max(sum(seconds[run]) for run in device.pace.runs(seconds)) <= 0.5


def test_a_tiny_budget_cuts_one_op_into_many_submissions_with_the_same_result(gpu, monkeypatch):
    x, device, submissions = uniform(2, 8, 20, 20), restricted(gpu), []
    device.pace = Pace(1e9, 1e9, budget=2e-4)  # the whole is 0.9 ms of work
    program = convolt.compile(lambda x: ops.conv2d(x, WEIGHT, padding=1), device)
    program._compiled.prepare([TensorType(x.shape, F32)])
    execute = device.host.execute
    monkeypatch.setattr(device.host, "execute", lambda commands: submissions.append(execute(commands)))
    np.testing.assert_allclose(program(x), convolt.compile(program._compiled.function, gpu)(x), atol=1e-5)
    assert len(submissions) >= 4
