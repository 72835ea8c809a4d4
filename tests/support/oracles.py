"""Runs code that imports torchvision, timm or spandrel, in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

# torchvision's compiled ops do not load beside the CPU build of PyTorch, and its import names these two.
_START = """
import sys, numpy, torch
for name in "nms", "qnms":
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
torch.set_grad_enabled(False)
torch.manual_seed(0)
"""


def run_oracle(code, folder, *arguments):
    """Runs the code in a folder, and returns what it prints."""
    if not (packages := os.environ.get("CONVOLT_ORACLES")):
        pytest.skip("./test installs torchvision, timm and spandrel")
    paths = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", _START + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
