"""Draws seeded steps of every op, over views of any type and layout, and runs one between guards."""

import math
import random

import numpy as np

from convolt.formats import dtypes
from convolt.formats.codecs import can_encode, encode, random_blocks
from convolt.formats.dtypes import BF16, F16, F32, I32
from convolt.formats.quantized import Quantized
from convolt.graph.definitions.attention import Attention
from convolt.graph.definitions.bit_field import BitField
from convolt.graph.definitions.convolution import Conv, ConvTranspose, DeformConv, Im2Col
from convolt.graph.definitions.elementwise import UNARY, Copy, MixPairs
from convolt.graph.definitions.exact import COMPARISONS, FUNCTIONS, INTEGER_FUNCTIONS, ROUNDINGS, Exact
from convolt.graph.definitions.leaves import Input
from convolt.graph.definitions.matrix import GetRows, MatMul, Softmax
from convolt.graph.definitions.ordering import COMBINATIONS, ArgExtreme, ArgSort, ScatterRows
from convolt.graph.definitions.pixels import U8, U16, FromPixels, ToPixels
from convolt.graph.definitions.resize import AxisResize, Resize
from convolt.graph.definitions.spatial import Pad, Pool
from convolt.graph.definitions.statistics import GroupNorm, Mean, RowNorm
from convolt.graph.host_bytes import HostBytes
from convolt.graph.node import Node, Stage
from convolt.graph.step import Step
from convolt.graph.view import Role, Storage, View
from convolt.runtime.inspection.measure import POISON, run_guarded
from convolt.runtime.placement import PlacedStep, Placement

BLOCKED = [dtype for dtype in dtypes.ALL if dtype.is_blocked]
# These take any value, and do not magnify its error. tests/ops checks the others, each on its own domain.
STAGES = (
    *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"),
    *("add", "sub", "rsub", "mul", "div", "max", "min", "prelu"),
)


class Draw(random.Random):
    """Makes one step. `memory` has the bytes of its inputs, with poison in the gaps."""

    def __init__(self, seed):
        super().__init__(seed)
        self.values = np.random.default_rng(self.getrandbits(32))
        self.memory = {}

    def sizes(self, count, low, high):
        return tuple(self.randint(low, high) for _ in range(count))

    def float_type(self):
        return self.choice([F32, F32, F16, F16, BF16])

    def channels(self):
        return self.choice([1, 3, 8, 8, 13, 32])

    def layout(self, dtype, shape, role):
        """Draws a view that is dense, channels-last or shuffled, half of the time with gaps and an offset."""
        rank, unit = len(shape), dtype.block_size
        free = list(range(rank - dtype.is_blocked))
        order = self.choice([free, free[:1] + free[2:] + free[1:2], self.sample(free, len(free))])
        gaps = self.choice([[0], [0], [0, 8], [0, 1, 3]])
        strides, step = [0] * rank, 1 if dtype.is_blocked or self.random() < 0.9 else 2
        for axis in reversed(order + [rank - 1] * dtype.is_blocked):
            strides[axis] = step
            step *= shape[axis]
            step += self.choice(gaps) * unit
        view = View(Storage(0, role), dtype, shape, tuple(strides), self.choice(gaps) * unit)
        view.storage.nbytes = view.byte_range[1]
        return view

    def tensor(self, shape, dtype=None, values=None, constant=False):
        """Draws a view and its data. Its floats are exact in every type, so f16 rounding changes nothing."""
        view = self.layout(dtype or self.float_type(), shape, Role.CONSTANT if constant else Role.INPUT)
        memory = np.full(view.storage.nbytes, POISON, np.uint8)
        elements = view.array(memory)
        if view.dtype.is_blocked:
            values = random_blocks(self.values, view.dtype, shape).reshape(elements.shape)
        elif values is None:
            values = self.values.integers(-64, 65, shape) / (1 if view.dtype == I32 else 64)
        elements[...] = encode(values[..., None], BF16) if view.dtype == BF16 else values
        if constant:
            view.storage.data = HostBytes.owning(memory)
            view.storage.key = view.storage.data.key
        else:
            self.memory[view.storage] = memory
        return view

    def weight(self, shape, dtype=None):
        return self.tensor(shape, dtype, constant=self.random() < 0.5)

    def stage(self, shape):
        function = self.choice(STAGES)
        if function in UNARY:
            return Stage(function)
        if function == "div" or self.random() < 0.3:
            return Stage(function, self.choice([-0.75, 0.5]))
        own = tuple(self.choice([1, size, size]) for size in shape)
        return Stage(function, self.weight(own).broadcast(shape))

    def step(self, op, *inputs, dtype=None):
        shape, inferred = op.infer(*(Node(Input(), (), view.shape, view.dtype) for view in inputs))
        dtype = dtype or (inferred if op.names_its_type else self.float_type())
        all_floats = {dtype, inputs[0].dtype} <= {F32, F16, BF16}
        stages = self.choice([0, 1, 3]) if op.takes_epilogue and all_floats else 0
        epilogue = tuple(self.stage(shape) for _ in range(stages))
        return Step(op, inputs, self.layout(dtype, shape, Role.OUTPUT), epilogue)

    def window(self, axes):
        """Draws the input's sizes, and a kernel, stride, padding and dilation that fit them."""
        kernel = self.sizes(axes, 1, 4 if axes < 3 else 3)
        stride, dilation = (self.sizes(axes, 1, self.choice([1, 3])) for _ in range(2))
        padding = tuple(self.sizes(2, 0, 3) for _ in range(axes))
        spans = [d * (k - 1) + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
        sizes = tuple(max(span, 1) + self.randint(0, [300, 24, 6][axes - 1]) for span in spans)
        return sizes, kernel, stride, padding, dilation


def conv(draw):
    sizes, kernel, *geometry = draw.window(draw.choice([1, 2, 2, 3]))
    groups, inputs, outputs = draw.choice([1, 1, 2]), draw.channels(), draw.channels()
    x = draw.tensor((draw.randint(1, 2), groups * inputs, *sizes))
    return draw.step(Conv(*geometry, groups), x, draw.weight((groups * outputs, inputs, *kernel)))


def depthwise(draw):
    sizes, kernel, *geometry = draw.window(draw.choice([1, 2, 2, 3]))
    channels = draw.choice([45, 64, 72])
    x = draw.tensor((2, channels, *sizes))
    return draw.step(Conv(*geometry, channels), x, draw.weight((channels, 1, *kernel)))


def planes(draw):
    """Draws a depthwise convolution whose rows are whole octets."""
    kernel, channels = draw.sizes(2, 1, 7), draw.choice([45, 64, 72])
    padding = tuple(draw.sizes(2, 0, most) for most in (3, 8))
    x = draw.tensor((2, channels, draw.randint(7, 30), draw.choice([8, 24, 40])))
    return draw.step(
        Conv(draw.sizes(2, 1, 2), padding, (1, 1), channels), x, draw.weight((channels, 1, *kernel))
    )


def conv_transpose(draw):
    axes = draw.randint(1, 2)
    kernel, stride, dilation = draw.sizes(axes, 1, 5), draw.sizes(axes, 1, 3), draw.sizes(axes, 1, 2)
    padding = tuple(draw.randint(0, (k - 1) * d // 2) for k, d in zip(kernel, dilation, strict=True))
    extra = tuple(draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    groups, inputs, outputs = draw.randint(1, 2), draw.channels(), draw.channels()
    x = draw.tensor((2, groups * inputs, *draw.sizes(axes, 1, 12)))
    weight = draw.weight((groups * inputs, outputs, *kernel))
    return draw.step(ConvTranspose(stride, padding, extra, dilation, groups), x, weight)


def im2col(draw):
    sizes, *geometry = draw.window(draw.randint(1, 3))
    return draw.step(Im2Col(*geometry, draw.float_type()), draw.tensor((2, draw.channels(), *sizes)))


def pool(draw):
    kernel, kind = draw.sizes(2, 1, 5), draw.choice(["max", "avg"])
    padding = tuple(draw.randint(0, taps // 2) for taps in kernel)
    dilation = draw.sizes(2, 1, 2 if kind == "max" else 1)
    op = Pool(kind, kernel, draw.sizes(2, 1, 3), padding, dilation, draw.random() < 0.5, draw.random() < 0.5)
    return draw.step(op, draw.tensor((2, draw.channels(), *draw.sizes(2, 9, 14))))


def any_shape(draw, least_rank=1):
    shape = list(draw.sizes(draw.randint(least_rank, 6), 1, 4))
    if shape:
        shape[draw.randrange(len(shape))] = draw.choice([8, 16, 37, 72])
    return tuple(shape)


def pad(draw):
    shape, mode = any_shape(draw), draw.choice(["constant", "reflect", "replicate", "circular"])
    padding = tuple(draw.sizes(2, 0, min(draw.choice([0, 3, 3]), size - 1)) for size in shape)
    return draw.step(Pad(padding, mode, 0.5), draw.tensor(shape))


def resize(draw):
    shape, axes = any_shape(draw), []
    for size in shape[-draw.randint(1, 4) :]:
        kind = draw.choice(["nearest", "nearest-exact", "nearest-ggml", "linear", "cubic"])
        option = draw.choice([{}, {"align_corners": True}, {"antialias": True}]) if kind[0] != "n" else {}
        axes.append(AxisResize(draw.randint(1, 2 * size), kind, **option))
    return draw.step(Resize(tuple(axes)), draw.tensor(shape))


def softmax(draw):
    shape = any_shape(draw)
    axis = draw.choice([shape.index(max(shape)), draw.randrange(len(shape))])
    return draw.step(Softmax(axis), draw.tensor(shape))


def copy(draw):
    source, target = (draw.choice([F32, F16, BF16, I32]) for _ in range(2))
    return draw.step(Copy(target), draw.tensor(any_shape(draw, 0), source))


def bit_field(draw):
    start, shape = draw.randrange(32), any_shape(draw)
    op = BitField(start, draw.randint(1, min(31, 32 - start)), draw.random() < 0.5)
    return draw.step(op, draw.tensor(shape, I32, draw.values.integers(-(2**31), 2**31, shape)), dtype=I32)


def exact(draw):
    function, shape = draw.choice(FUNCTIONS), any_shape(draw)
    are_integers = function in INTEGER_FUNCTIONS or (function not in ROUNDINGS and draw.random() < 0.5)

    def operand(is_integer):
        own = tuple(draw.choice([1, size, size]) for size in shape)
        most = draw.choice([3, 2**31]) if is_integer else 9
        values = draw.values.integers(-most, most, own)
        return (
            draw.tensor(own, I32, values)
            if is_integer
            else draw.tensor(own, draw.choice([F32, F16]), values / 2)
        )

    inputs = [operand(are_integers) for _ in range(1 if function in ROUNDINGS else 2)]
    inputs += [operand(True)] if function == "where" else []
    return draw.step(Exact(function), *inputs, dtype=I32 if are_integers or function in COMPARISONS else None)


def numbers(draw, shape, are_integers):
    """Draws values with many ties."""
    values = draw.values.integers(-9, 9, shape)
    if are_integers:
        return draw.tensor(shape, I32, values + draw.choice([0, 2**31 - 9, 9 - 2**31]))
    return draw.tensor(shape, draw.float_type(), values / 2)


def lines(draw):
    shape = (draw.randint(1, 4), draw.choice([1, 2, 16, 17, 300, 700]), draw.choice([1, 1, 5]))
    return numbers(draw, shape, draw.random() < 0.3)


def arg_extreme(draw):
    return draw.step(ArgExtreme(draw.random() < 0.5), lines(draw), dtype=I32)


def arg_sort(draw):
    return draw.step(ArgSort(draw.random() < 0.5), lines(draw), dtype=I32)


def scatter_rows(draw):
    (rows, count, width), are_integers = draw.sizes(3, 1, 20), draw.random() < 0.3
    places = draw.tensor((count,), I32, np.sort(draw.values.integers(0, rows, count)))
    table, updates = (numbers(draw, (length, width), are_integers) for length in (rows, count))
    op = ScatterRows(draw.choice(COMBINATIONS))
    return draw.step(op, table, places, updates, dtype=I32 if are_integers else F32)


def mix_pairs(draw):
    shape = (*draw.sizes(draw.randint(0, 3), 1, 5), 2 * draw.randint(1, 20))
    factors = (draw.tensor((*(draw.choice([1, size]) for size in shape[:-1]), shape[-1])) for _ in range(2))
    return draw.step(MixPairs(), draw.tensor(shape), *factors)


def dense(dtype, shape, role):
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return View(Storage(dtype.nbytes(math.prod(shape)), role), dtype, shape, strides)


def from_pixels(draw):
    pixels = dense(draw.choice([U8, U16]), (*draw.sizes(2, 1, 20), draw.randint(1, 4)), Role.INPUT)
    draw.memory[pixels.storage] = draw.values.integers(0, 256, pixels.storage.nbytes, np.uint8)
    return Step(FromPixels(), (pixels,), dense(F32, pixels.shape, Role.OUTPUT), ())


def to_pixels(draw):
    size, op = draw.sizes(2, 1, 20), ToPixels(draw.choice([U8, U16]))
    planes = tuple(draw.tensor((count, *size)) for count in draw.choice([[3], [3, 1]]))
    return Step(op, planes, dense(op.dtype, (*size, 2 + len(planes)), Role.OUTPUT), ())


def block_copy(draw):
    blocked = draw.choice(BLOCKED)
    pairs = [(blocked, draw.float_type()), (blocked, blocked)]
    source, target = draw.choice(pairs + [(draw.float_type(), blocked)] * 2 * can_encode(blocked))
    shape = (*draw.sizes(draw.randint(0, 3), 1, 4), blocked.block_size * draw.randint(1, 3))
    return draw.step(Copy(target), draw.tensor(shape, source))


def matrix_type(draw):
    """Draws a type for a matrix, and a row length that suits it."""
    if draw.random() < 0.5:
        return draw.float_type(), draw.choice([1, 7, 64, 77])
    dtype = draw.choice(BLOCKED)
    return dtype, dtype.block_size * draw.randint(1, 2)


def matmul(draw):
    (dtype, depth), batch = matrix_type(draw), draw.sizes(draw.randint(0, 3), 1, 2)
    own_batch = tuple(draw.choice([1, size]) for size in batch)
    x = draw.tensor((*batch, draw.choice([1, 3, 40, 70]), depth))
    return draw.step(MatMul(), x, draw.weight((*own_batch, draw.choice([1, 9, 64, 75]), depth), dtype))


def get_rows(draw):
    (dtype, length), batch, rows = matrix_type(draw), draw.sizes(draw.randint(0, 2), 1, 3), draw.randint(1, 9)
    dtype, shape = I32 if draw.random() < 0.1 else dtype, (*batch, draw.randint(1, 20))
    indices = draw.tensor(shape, I32, draw.values.integers(0, rows, shape))
    table = draw.weight((*batch, rows, length), dtype)
    return draw.step(GetRows(), table, indices, dtype=I32 if dtype == I32 else None)


def row_norm(draw):
    shape = (*draw.sizes(draw.randint(0, 4), 1, 4), draw.choice([8, 37, 72, 300]))
    return draw.step(RowNorm(draw.random() < 0.5, 1e-2), draw.tensor(shape))


def group_norm(draw):
    groups = draw.randint(1, 3)
    shape = (draw.randint(1, 2), groups * draw.channels(), *draw.sizes(draw.randint(0, 3), 2, 7))
    return draw.step(GroupNorm(groups, 1e-2), draw.tensor(shape))


def mean(draw):
    shape = any_shape(draw)[:4]
    axes = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    return draw.step(Mean(tuple(sorted(axes))), draw.tensor(shape))


def attention(draw):
    batch, (queries, keys) = draw.sizes(draw.randint(0, 2), 1, 2), draw.sizes(2, 1, 70)
    key_size, value_size = (draw.choice([5, 16, 24, 136]) for _ in range(2))
    shapes = [(queries, key_size), (keys, key_size), (keys, value_size)]
    masks = [draw.weight((draw.choice([1, queries]), keys))] if draw.random() < 0.5 else []
    return draw.step(Attention(0.25), *(draw.tensor((*batch, *shape)) for shape in shapes), *masks)


def deform_conv(draw):
    kernel, padding, stride = draw.sizes(2, 1, 3), draw.sizes(2, 0, 1), draw.sizes(2, 1, 2)
    sizes, groups, inputs = draw.sizes(2, 3, 9), draw.randint(1, 2), draw.channels()
    places = [(n + 2 * p - k) // s + 1 for n, p, k, s in zip(sizes, padding, kernel, stride, strict=True)]
    taps = kernel[0] * kernel[1] * draw.choice([1, groups])
    x, weight = (
        draw.tensor((2, groups * inputs, *sizes)),
        draw.weight((groups * draw.channels(), inputs, *kernel)),
    )
    offsets, mask = (draw.tensor((2, each * taps, *places)) for each in (2, 1))
    return draw.step(DeformConv(stride, padding, (1, 1)), x, weight, offsets, mask)


KINDS = {
    make.__name__: make
    for make in (
        *(conv, depthwise, planes, conv_transpose, im2col, pool, pad, resize),
        *(softmax, copy, block_copy, matmul, get_rows),
        *(row_norm, group_norm, mean, attention, deform_conv),
        *(arg_extreme, arg_sort, scatter_rows),
        *(bit_field, exact, mix_pairs, from_pixels, to_pixels),
    )
}


def random_step(kind, seed):
    """Returns a seeded step of this kind, and the bytes of each of its inputs."""
    draw = Draw(f"{kind} {seed}")
    return KINDS[kind](draw), draw.memory


def run_step(device, step, memory, precision="f32"):
    """Runs a step and returns its result in float64. It may raise `Refusal`, and fails on a stray write."""
    placed = PlacedStep(step, device, device.select(step, precision))
    inputs = tuple(View(storage, I32, (), ()) for storage in memory)
    placement = Placement(device, precision, inputs, (step.output,), (placed,))
    (result,), stray = run_guarded(placement, list(memory.values()))
    assert stray == []
    return np.asarray(result.dequantize() if isinstance(result, Quantized) else result, np.float64)
