"""Draws random convolution layers, to show whether speed on the benchmark's shapes carries over.

Never tune on these. No tile, rule or rate of the cost model may be chosen by their timings, and neither the
seed nor the distribution may change to suit a result.
"""

from __future__ import annotations

import random

from convolt.formats.dtypes import F16
from convolt.harness.ggml_cases.kinds.convolution import Conv2d

SEED = 1
COUNT = 30

# Each value with its weight, roughly as networks for pictures have them.
_INPUTS = {
    3: 2,
    16: 1,
    24: 1,
    32: 2,
    48: 1,
    64: 3,
    96: 2,
    128: 3,
    160: 1,
    192: 1,
    256: 3,
    320: 1,
    512: 2,
    1024: 1,
}
_OUTPUTS = _INPUTS | {3: 1}
_TAPS = {1: 6, 2: 1, 3: 10, 4: 1, 5: 3, 7: 2}
_STRIDES = {1: 3, 2: 1}
_BATCHES = {1: 5, 2: 2, 4: 2, 8: 1, 16: 1}
_ASPECTS = {1.0: 3, 4 / 3: 1, 16 / 9: 1}
_LEAST_EDGE, _MOST_EDGE = 7, 512
_LEAST_FLOPS, _MOST_FLOPS = 2e7, 3e10
_MOST_ELEMENTS = 2**24  # of the input, and of the result


def random_layers() -> list[Conv2d]:
    rng = random.Random(SEED)
    layers: list[Conv2d] = []
    while len(layers) < COUNT:
        inputs, outputs, taps, stride, batch = (
            rng.choices(list(table), list(table.values()))[0]
            for table in (_INPUTS, _OUTPUTS, _TAPS, _STRIDES, _BATCHES)
        )
        height = round(_LEAST_EDGE * (_MOST_EDGE / _LEAST_EDGE) ** rng.random())
        width = round(height * rng.choices(list(_ASPECTS), list(_ASPECTS.values()))[0])
        padding = (taps - 1) // 2
        sizes = (width, height, inputs, batch), (taps, taps, inputs, outputs)
        layer = Conv2d(*sizes, F16, stride, stride, padding, padding)
        is_plausible = 3 in (inputs, outputs) or 1 / 8 <= outputs / inputs <= 8
        largest = max(layer.operands()[1].size, layer.result().size)
        if is_plausible and _LEAST_FLOPS <= layer.flops <= _MOST_FLOPS and largest <= _MOST_ELEMENTS:
            layers.append(layer)
    return layers
