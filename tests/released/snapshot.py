"""Records a release: its public surface, and a file of each stored format as that release writes it.

In tests/, with the release installed and lavapipe as `vulkan:0`, run `python -m released.snapshot`.
That makes a folder beside this file, named for the version. Commit it, and never change it.
"""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
from released.surface import surface
from support import uniform

import convolt
from convolt import ops

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))

# The calls that the saved program has seen: an input's shape and type, and a static argument.
SIGNATURES = [
    ((1, 16, 8, 8), np.float32, 0.5),
    ((1, 16, 4, 8), np.float16, 0.5),
    ((1, 16, 4, 8), np.float16, 2),
]

CASES = (
    "MUL_MAT(type_a=f16,type_b=f32,m=32,n=32,k=64,bs=[1,1],nr=[1,1]),"
    "MUL_MAT(type_a=q4_0,type_b=f32,m=16,n=1,k=256,bs=[1,1],nr=[1,1]),"  # which PyTorch declines
    "CPY(type_src=f32,type_dst=q4_K,ne=[256,4,4,4])"  # which convolt declines
)
HARNESS_RUNS = {
    "test": ["test", "-o", CASES],
    "support": ["support", "-o", CASES],
    "perf": ["perf", "-o", CASES, "--vs", "torch"],
    "models": ["perf", "--models", "-p", "compact", "--small", "--vs", "torch"],
}
AS_JSON = ["-b", "cpu", "--output", "json"]


def network(x, gain):
    """Runs layers that can be tuned, with weights of float, half and block types."""
    features = ops.conv2d(x, uniform(16, 16, 3, 3, dtype=np.float16) / 8, uniform(16), padding=1)
    tokens = ops.linear(features.reshape(1, -1, 32), uniform(32, 32) / 4)
    attended = ops.scaled_dot_product_attention(tokens, tokens, tokens)
    return attended * gain, ops.linear(attended, convolt.quantize(uniform(8, 32), "q4_0"))


def write_surface(folder):
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())]
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_program(folder):
    program, arrays = convolt.compile(network, "cpu"), {}
    for index, (shape, dtype, gain) in enumerate(SIGNATURES):
        x = uniform(*shape, dtype=dtype)
        results = np.concatenate([result.ravel() for result in program(x, gain)])
        arrays |= {f"x{index}": x, f"gain{index}": gain, f"results{index}": results}
    program.save(folder / "program.gguf")
    np.savez_compressed(folder / "program.npz", **arrays)


def write_harness_runs(folder):
    for name, arguments in HARNESS_RUNS.items():
        (folder / f"{name}.jsonl").write_bytes(_output_of(*arguments, *AS_JSON))


def write_tuning(folder):
    os.environ["CONVOLT_TUNING"] = str(folder / "tuning.json")
    for precision in "f32", "f16":
        _output_of("tune", "-m", folder / "program.gguf", "-b", "vulkan:0", "--precision", precision)


def _output_of(*arguments):
    return subprocess.check_output([sys.executable, "-m", "convolt", *arguments])


if __name__ == "__main__":
    target = HERE / metadata.version("convolt")
    if target.exists():
        sys.exit(f"{target} exists, and the record of a release never changes")
    target.mkdir()
    for write in write_surface, write_program, write_harness_runs, write_tuning:
        write(target)
