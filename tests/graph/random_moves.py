"""The moves that random graphs are made of. Each extends a `RandomGraph` from a tensor `x` of four axes.

A step's function takes `convolt.ops` or PyTorch's ops as `o`, so one graph serves both libraries.
"""

import math

import numpy as np

ACTIVATIONS = "relu", "relu6", "leaky_relu", "abs", "hardswish", "silu", "mish", "softplus", "sigmoid", "exp"
APPROXIMATED = "gelu", "tanh", "erf", "elu", "hardsigmoid", "sin", "cos"


def convolve(g, x):
    channels, taps = x.shape[1], g.choice([1, 1, 2, 3, 3])
    groups = g.choice([1, 1, 1, channels, math.gcd(channels, 2)])
    outputs = groups * g.choice([3, 8, 16] if groups <= 2 else [1])
    options = g.choice([1, 1, 2]), g.choice([taps // 2, taps - 1]), 1, groups
    weight = g.constant(outputs, channels // groups, taps, taps, scale=g.size() / taps / channels**0.5)
    bias = [g.constant(outputs)] * g.choice([0, 1])
    function = lambda o, x, w, b=None: o.conv2d(x, w, b, *options)  # noqa: E731
    return g.step(f"conv2d{options}", function, x, weight, *bias, kind="product")


def convolve_transposed(g, x):
    weight, stride = g.constant(x.shape[1], g.choice([3, 8]), 2, 3, scale=0.3), g.choice([1, 2])
    function = lambda o, x, w: o.conv_transpose2d(x, w, None, stride)  # noqa: E731
    return g.step(f"conv_transpose2d {stride}", function, x, weight, kind="product")


def multiply_matrices(g, x):
    if g.choice([0, 1]):
        weight = g.constant(g.choice([4, 8, 16]), x.shape[3], scale=g.size() / 2)
        return g.step("linear", lambda o, x, w: o.linear(x, w), x, weight, kind="product")
    other = g.pick(lambda y: y.shape[:2] == x.shape[:2] and y.shape[3] == x.shape[3])
    return g.step("x @ y.mT", lambda o, x, y: x @ y.transpose(2, 3), x, other, kind="product")


def attend(g, x):
    key, value = (g.pick(lambda y: y.shape == x.shape) for _ in range(2))
    function = lambda o, *operands: o.scaled_dot_product_attention(*operands)  # noqa: E731
    return g.step("attention", function, x, key, value, kind="attention")


def activate(g, x):
    name = g.choice(ACTIVATIONS + APPROXIMATED + ("relu",) * 3)
    kind = "approximate" if name in APPROXIMATED else "plain"
    return g.step(name, lambda o, x: getattr(o, name)(x), x, kind=kind)


def magnify(g, x):
    """Takes a function that is steep near 0, and so shows what was lost from small values."""
    floor = g.choice([1e-8, 1e-4, 1.0])
    name, kind = g.choice([("sqrt", "plain"), ("rsqrt", "plain"), ("log", "approximate")])
    size = g.step("abs", lambda o, x: o.abs(x), x)
    size = g.step(f"+ {floor}", lambda o, x: x + floor, size)
    return g.step(name, lambda o, x: getattr(o, name)(x), size, kind=kind)


def with_a_number(g, x):
    number = g.size() * g.choice([1, -1, 0.7])
    name, function, kind = g.choice(
        [
            ("*", lambda o, x: x * number, "scaling"),
            ("/", lambda o, x: x / number, "scaling"),
            ("subtracted from", lambda o, x: number - x, "plain"),
            ("at most", lambda o, x: o.clamp(x, max=number), "plain"),
        ]
    )
    return g.step(f"{name} {number}", function, x, kind=kind)


def combine(g, x):
    """Takes a second tensor that broadcasts: one from the graph, `x` itself, or a new constant."""
    if g.choice([0, 1, 1]):
        other = g.pick(
            lambda y: all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape, y.shape, strict=True))
        )
    else:
        other = g.constant(*(g.choice([1, size]) for size in x.shape), scale=g.size())
    name, function, kind = g.choice(
        [
            ("+", lambda o, x, y: x + y, "plain"),
            ("-", lambda o, x, y: x - y, "plain"),
            ("*", lambda o, x, y: x * y, "scaling"),
            ("/", lambda o, x, y: x / y, "scaling"),
            ("maximum", lambda o, x, y: o.maximum(x, y), "plain"),
        ]
    )
    return g.step(name, function, *g.sample([x, other], 2), kind=kind)


def scale_channels(g, x):
    """Acts as a batch norm does, which folds into a convolution."""
    scale, shift = (g.constant(x.shape[1], 1, 1, scale=g.size()) for _ in range(2))
    return g.step(
        "+", lambda o, x, y: x + y, g.step("*", lambda o, x, y: x * y, x, scale, kind="scaling"), shift
    )


def reduce(g, x):
    name, axes = g.choice(["mean", "sum", "var", "amax", "amin"]), g.sample(range(4), g.choice([1, 1, 2]))
    if name == "var" and math.prod(x.shape[axis] for axis in axes) == 1:
        return x
    kind = "scaling" if name == "var" else "plain"
    return g.step(f"{name} {axes}", lambda o, x: getattr(o, name)(x, axes, keepdim=True), x, kind=kind)


def normalise(g, x):
    axis, row, groups = g.randrange(4), x.shape[3:], math.gcd(x.shape[1], 2)
    name, function = g.choice(
        [
            ("layer_norm", lambda o, x: o.layer_norm(x, row)),
            ("rms_norm", lambda o, x: o.rms_norm(x, row, eps=1e-6)),
            (f"group_norm {groups}", lambda o, x: o.group_norm(x, groups)),
            (f"softmax {axis}", lambda o, x: o.softmax(x, axis)),
            (f"log_softmax {axis}", lambda o, x: o.log_softmax(x, axis)),
        ]
    )
    return g.step(name, function, x, kind="approximate" if name.startswith("log") else "plain")


def normalise_by_hand(g, x):
    """Writes `x * rsqrt(mean(x * x))` out, whose squares are far outside the range of `x`."""
    axis = g.randrange(4)
    squares = g.step("*", lambda o, x, y: x * y, x, x, kind="scaling")
    mean = g.step(f"mean {axis}", lambda o, x: o.mean(x, axis, keepdim=True), squares, kind="scaling")
    inverse = g.step("rsqrt", lambda o, x: o.rsqrt(x), mean)
    return g.step("*", lambda o, x, y: x * y, x, inverse, kind="scaling")


def pool(g, x):
    name, window = g.choice(["max_pool2d", "avg_pool2d"]), g.choice([(3, 1, 1), (3, 2, 1), (2, 2, 1)])
    return g.step(f"{name}{window}", lambda o, x: getattr(o, name)(x, *window), x)


def resize(g, x):
    mode, size = g.choice(["nearest", "nearest", "bilinear"]), [n * g.choice([1, 2, 2]) for n in x.shape[2:]]
    return g.step(f"{mode} {size}", lambda o, x: o.interpolate(x, size, mode=mode), x)


def pad(g, x):
    mode = g.choice(["constant", "constant", "reflect", "replicate", "circular"])
    amounts = [g.choice([0, 1, 1, -1] if size > 2 else [0]) for size in np.repeat(x.shape[:1:-1], 2)]
    return g.step(f"pad {amounts} {mode}", lambda o, x: o.pad(x, amounts, mode), x, kind="move")


def join(g, x):
    axis = g.choice([1, 1, 1, 0, 2, 3])
    rest = lambda y: (y.shape[:axis], y.shape[axis + 1 :])  # noqa: E731
    parts = [x, *(g.pick(lambda y: rest(y) == rest(x)) for _ in range(g.randint(1, 2)))]
    return g.step(
        f"cat {axis}", lambda o, *parts: o.cat(parts, axis), *g.sample(parts, len(parts)), kind="move"
    )


def view(g, x):
    axis, order = g.randrange(4), g.sample(range(4), 4)
    start, step = g.randrange(x.shape[axis]), g.randint(1, 2)
    cut = (*[slice(None)] * axis, slice(start, g.choice([None, start + 1, start + 8]), step))
    shuffled, wider = [x.shape[each] for each in order], [3 if size == 1 else size for size in x.shape]
    name, function = g.choice(
        [
            (f"slice {cut[-1]} of axis {axis}", lambda o, x: x[cut]),
            (f"slice {cut[-1]} of axis {axis}", lambda o, x: x[cut]),
            (f"permute {order}", lambda o, x: x.permute(*order)),
            ("reshape", lambda o, x: x.reshape(*shuffled)),
            ("expand", lambda o, x: x.expand(*wider)),
            (f"roll {start} {axis}", lambda o, x: o.roll(x, start, axis)),
        ]
    )
    return g.step(name, function, x, kind="move")


def start_from_a_constant(g, x):
    """Later moves go on from the constant, and so make a subgraph that depends on no input."""
    return view(g, g.constant(*x.shape, scale=g.size()))


MOVES = {
    convolve: 6,
    convolve_transposed: 1,
    multiply_matrices: 2,
    attend: 1,
    activate: 4,
    magnify: 1,
    with_a_number: 2,
    combine: 6,
    scale_channels: 2,
    reduce: 2,
    normalise: 2,
    normalise_by_hand: 1,
    pool: 1,
    resize: 1,
    pad: 2,
    join: 4,
    view: 6,
    start_from_a_constant: 2,
}
