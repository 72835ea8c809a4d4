"""Times the planning of new input shapes: planning_probe.py DEVICE NETWORK LAYERS SHAPES [direct]

Without `direct` it uses public names alone, so that it runs on a released convolt too.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import convolt
from convolt import Tensor, ops

WIDTH = 32
_random = np.random.default_rng(0)


def _weight(*shape: int) -> Any:
    return _random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


def residual_convolution() -> Callable[[Tensor], Tensor]:
    """A layer of one step."""
    weight, bias = _weight(WIDTH, WIDTH, 3, 3), _weight(WIDTH)
    return lambda x: ops.tanh(ops.conv2d(x, weight, bias, padding=1)) * 0.1 + x


def transformer_block() -> Callable[[Tensor], Tensor]:
    """A layer of seven steps."""
    qkv, out, up, down = (_weight(a * WIDTH, b * WIDTH) for a, b in ((3, 1), (1, 1), (4, 1), (1, 4)))
    gain, bias = _weight(WIDTH), _weight(WIDTH)

    def block(x: Tensor) -> Tensor:
        heads = ops.linear(ops.layer_norm(x, WIDTH, gain, bias), qkv).reshape(-1, 3, 2, WIDTH // 2)
        mixed = ops.scaled_dot_product_attention(*heads.permute(1, 2, 0, 3))
        x = ops.linear(mixed.transpose(0, 1).reshape(x.shape), out, bias) + x
        return ops.linear(ops.gelu(ops.linear(ops.layer_norm(x, WIDTH, gain, bias), up)), down, bias) + x

    return block


NETWORKS = {
    "convolutions": (residual_convolution, lambda size: (1, WIDTH, 8, size)),
    "transformer": (transformer_block, lambda size: (size, WIDTH)),
}


def planning_seconds(program: convolt.Program, x: Any) -> float:
    """Traces, plans and records, and does not run."""
    from convolt.runtime.compiled_function import split_arguments
    from convolt.runtime.program import compiled_of

    start = time.perf_counter()
    compiled_of(program).executable(split_arguments([x])[0])
    return time.perf_counter() - start


def probe(device: str, network: str, depth: int, shapes: int, is_direct: bool) -> dict[str, Any]:
    """A shape's planning is what its first call takes longer than its second, with no pipeline to compile.

    Timed directly, it needs no run, which on a software driver takes longer than it does.
    """
    make_layer, shape_of = NETWORKS[network]

    def compiled(layers: list[Callable[[Tensor], Tensor]]) -> convolt.Program:
        def function(x: Tensor) -> Tensor:
            for layer in layers:
                x = layer(x)
            return x

        return convolt.compile(function, device, "f16", fallback=False)

    def seconds(program: convolt.Program, x: Any) -> float:
        start = time.thread_time()  # a software driver's own threads take longer, and vary by more
        program(x)
        return time.thread_time() - start

    layers = [make_layer() for _ in range(depth)]
    program, short = compiled(layers), compiled(layers[:4])
    first, *inputs = (_random.standard_normal(shape_of(8 + n), np.float32) for n in range(1 + shapes))
    for x in first, *inputs:
        short(x)  # compiles the pipelines
    program(first)
    times = [
        planning_seconds(program, x) if is_direct else seconds(program, x) - seconds(program, x)
        for x in inputs
    ]
    steps = int(program.explain(first).partition(" nodes,")[0].rpartition("\n")[2])
    result = np.asarray(program(inputs[-1]), np.float64)
    return {"seconds": statistics.median(times), "steps": steps, "result": result.ravel().tolist()}


if __name__ == "__main__":
    name, kind, count, sizes, *flags = sys.argv[1:]
    print(json.dumps(probe(name, kind, int(count), int(sizes), "direct" in flags)))
