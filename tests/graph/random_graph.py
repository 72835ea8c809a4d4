"""A seeded random graph, with PyTorch's float64 results and a bound on each result's error.

The bound comes from twins: further float64 runs in which every operand and result is disturbed by a few
times what rounding may do to it. How far they stray shows how well each element is conditioned. A twin
never overflows, so a value that leaves its type's range is a mismatch.
"""

import functools
import random
from dataclasses import dataclass

import numpy as np
import torch
from graph.random_moves import MOVES, convolve
from support import uniform
from support.oracle import TORCH

from convolt import ops
from convolt.graph.tensor import as_tensor

PAIRS = 6  # of twins, whose disturbances are opposite, so that one of each pair crosses a kink
MARGIN = 4  # the bound is this many times the farthest twin's distance
F32_NOISE = 2.0**-20  # 16 roundings, as a sum or a transcendental function takes several
F16_NOISE = 2.0**-10  # 2 roundings, or one truncation
F32_UNDERFLOW = 2.0**-116  # `silu` and its kin multiply an exponential that has underflowed
F16_UNDERFLOW = 2.0**-24

# A step is left out if it passes one of these limits.
MOST_ELEMENTS = 6000
MOST_VALUE = 1e12  # its square is still far inside f32
MOST_IN_F16 = 2.0**12  # for a product's operands and result
MOST_DOUBT = 0.05  # of a tensor's peak; past it the twins would not be near enough to predict anything

SIZES = [1] * 6 + [1e-3, 0.03, 30, 900]


class Unfit(Exception):
    """The step would make a graph that is too large, out of range or too ill-conditioned to judge."""


@dataclass(eq=False)
class Value:
    label: str
    exact: torch.Tensor
    twins: torch.Tensor
    may_be_f16: bool
    array: np.ndarray | None = None  # an input's or a constant's
    function: object = None
    operands: tuple = ()

    @functools.cached_property
    def at_f32(self):
        """PyTorch's own result in float32."""
        if self.function is None:
            return self.exact.float()
        return self.function(TORCH, *(operand.at_f32 for operand in self.operands))

    @property
    def shape(self):
        return tuple(self.exact.shape)

    @property
    def may_be_zero(self):
        return self.exact.abs().numpy() <= self.bound

    @property
    def bound(self):
        return MARGIN * (self.twins - self.exact).abs().amax(0).numpy()


class RandomGraph(random.Random):
    """Draws much the same graph, with the same constants, whatever the `image` size of its inputs is."""

    def __init__(self, seed, precision, image):
        super().__init__(seed)
        self._seed, self._is_f16 = seed, precision == "f16"
        self._noise = torch.Generator().manual_seed(seed)
        batch, steps = self.choice([1, 2]), self.randint(1, 14)
        self.inputs = [
            self._leaf("input", (batch, channels, *image), self.size())
            for channels in (8, self.choice([3, 8]))
        ]
        self._pool = list(self.inputs)
        for index in range(steps):
            self.seed(f"{seed} {index}")
            (move,) = self.choices(list(MOVES), list(MOVES.values()))
            if index == 0 and seed % 2:  # only what follows a product is held in f16, or channels-last
                move = convolve
            kept = len(self._pool)
            try:
                move(self, self.pick())
            except Unfit:
                del self._pool[kept:]
        self.outputs = [self._pool[-1], *self.choices(self._pool, k=self.randint(0, 3))]

    def size(self):
        return self.choice(SIZES)

    def pick(self, fits=lambda _: True):
        """Returns one of the latest tensors that fit."""
        return self.choice([value for value in self._pool if fits(value)][-self.choice([1, 2, 6]) :])

    def constant(self, *shape, scale=1):
        return self._leaf("constant", shape, scale)

    def step(self, label, function, *operands, kind="plain"):
        """Adds an op. Its `kind` says which errors it may make, as `_twins` spells out."""
        exact = function(TORCH, *(operand.exact for operand in operands))
        is_product = kind in ("product", "attention")
        peak = float(exact.abs().max())
        largest = max(peak, *(float(operand.exact.abs().max()) for operand in operands))
        if not (peak <= MOST_VALUE and exact.numel() <= MOST_ELEMENTS):
            raise Unfit
        if self._is_f16 and is_product and largest > MOST_IN_F16:
            raise Unfit
        if label == "/" and (operands[0].may_be_zero & operands[1].may_be_zero).any():
            raise Unfit  # rounding may make it 0 / 0, which no twin meets
        may_be_f16 = self._is_f16 and (is_product or any(operand.may_be_f16 for operand in operands))
        twins = self._twins(function, operands, kind, may_be_f16, peak)
        if not (twins - exact).abs().max() <= MOST_DOUBT * peak:
            raise Unfit
        value = Value(label, exact, twins, may_be_f16, None, function, operands)
        if not ((value.at_f32 - exact).abs().numpy() <= value.bound).all():
            raise Unfit  # the twins missed a cancellation that f32 itself suffers, as of a sum to exactly 0
        self._pool.append(value)
        return value

    def _twins(self, function, operands, kind, may_be_f16, peak):
        relative, tiny = (F16_NOISE, F16_UNDERFLOW) if may_be_f16 else (F32_NOISE, F32_UNDERFLOW)
        if kind in ("product", "attention"):  # only these round operands that came from no product
            given = [self._disturbed(operand.twins, relative, tiny) for operand in operands]
        else:
            given = [self._disturbed(operand.twins, F32_NOISE * (kind != "move"), 0) for operand in operands]
        results = torch.stack([function(TORCH, *each) for each in zip(*given, strict=True)])
        if kind == "move" and not may_be_f16:
            return results
        absolute = {
            "scaling": F32_UNDERFLOW,  # it leaves the range of its operands, so f16 must not hold it
            "approximate": max(tiny, F32_NOISE),  # these functions are accurate to a part of 1
            "product": max(tiny, F32_NOISE * peak),  # Winograd mixes neighbours of any size
            "attention": max(
                tiny, relative * float(operands[-1].exact.abs().max())
            ),  # its weights are rounded
        }
        return self._disturbed(results, relative, absolute.get(kind, tiny))

    def _disturbed(self, twins, relative, absolute):
        """Half of the noise is common to a tensor, as equal values round alike and do not average out."""
        shapes = (PAIRS, *twins.shape[1:]), (PAIRS, *[1] * (twins.ndim - 1))
        noise = sum(torch.rand(shape, generator=self._noise) * 2 - 1 for shape in shapes).double()
        return twins + torch.cat([noise, -noise]) * (relative * twins.abs() + absolute)

    def _leaf(self, label, shape, scale):
        dtype = self.choice([np.float32] * 7 + [np.float16])
        array = _array(shape, scale, dtype, f"{self._seed} {label} {self.randrange(2)}")
        exact = torch.tensor(array, dtype=torch.float64)
        label = f"{label} {array.dtype} up to {scale:.3g}"
        return Value(label, exact, exact.expand(2 * PAIRS, *shape), dtype == np.float16, array)

    def _needed(self):
        """The values that the outputs depend on, each after its operands."""
        found = []

        def visit(value):
            if value not in found:
                for operand in value.operands:
                    visit(operand)
                found.append(value)

        for output in self.outputs:
            visit(output)
        return found

    def __call__(self, *tensors):
        """Builds the graph in `convolt.ops`. Each use of a constant passes its array anew."""
        built = dict(zip(self.inputs, tensors, strict=True))

        def tensor_of(value):
            return built[value] if value in built else as_tensor(value.array)

        for value in self._needed():
            if value.function:
                built[value] = value.function(ops, *map(tensor_of, value.operands))
        return [tensor_of(output) for output in self.outputs]

    def __str__(self):
        names = {value: f"v{index}" for index, value in enumerate(self._needed())}
        lines = [
            f"{name} = {value.label} {' '.join(map(names.get, value.operands))}"
            f"  # {list(value.shape)}, peak {value.exact.abs().max():.3g}"
            for value, name in names.items()
        ]
        return "\n".join([*lines, f"return {', '.join(map(names.get, self.outputs))}"])

    def mismatch(self, results):
        """Describes the first result that is out of bounds, if there is one."""
        for index, (result, output) in enumerate(zip(results, self.outputs, strict=True)):
            exact, bound = output.exact.numpy(), output.bound
            if (result.shape, result.dtype) != (exact.shape, np.float32):
                return f"result {index} is {result.dtype}{list(result.shape)}"
            if len(wrong := np.argwhere(~(np.abs(result - exact) <= bound))):
                at = tuple(wrong[0].tolist())
                first = f"{result[at]:.9g} at {at}, not {exact[at]:.9g} ± {bound[at]:.2g}"
                return f"result {index} has {len(wrong)} wrong values of {result.size}, such as {first}"
        return None


@functools.lru_cache(64)
def _array(shape, scale, dtype, name):
    """Equal draws give the very same array, so constants are shared among uses and input sizes."""
    return (uniform(*shape, seed=random.Random(name).getrandbits(32)) * scale).astype(dtype)
