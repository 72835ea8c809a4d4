"""A block of SPAN, with its activations in each form that ncnn's tools write, against ncnn."""

import numpy as np
import pytest
from support.upscalers import NcnnWriter, cat_eye, run_ncnn

import convolt

# Each as a layer of its own, and as the settings that fuse it into a convolution.
FORMS = {
    "Swish": ("Swish", ""),
    "Mish": ("Mish", ""),
    "HardSwish": ("HardSwish", "0=0.166667 1=0.5"),
    "fused sigmoid": (None, " 9=4"),
    "fused Mish": (None, " 9=5"),
    "fused HardSwish": (None, " 9=6 -23310=2,0.166667,0.5"),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_is_within_a_step_of_ncnn(form, tmp_path):
    (kind, settings), net = FORMS[form], NcnnWriter()
    x = net.conv("data", 3, 8)
    inner = net.conv(x, 8, 8, gain=3, fused="" if kind else settings)
    result = net.conv(net.layer(kind, [inner], settings) if kind else inner, 8, 8)
    gate = net.layer("BinaryOp", [net.layer("Sigmoid", [result])], "0=1 1=1 2=0.5")
    block = net.layer(
        "BinaryOp" if kind else "Eltwise",
        [net.layer("BinaryOp", [result, x], "0=0"), gate],
        "0=2" if kind else "0=0",
    )
    joined = net.conv(net.layer("Concat", [x, block]), 16, 8)
    net.layer("PixelShuffle", [net.conv(joined, 8, 12, gain=0.5, mean=0.5)], "0=2")
    param, pixels = net.save(tmp_path / "span.param"), cat_eye(20, 24)
    expected = run_ncnn(param, pixels)
    assert expected.std() > 0.05
    assert np.abs(convolt.load(param, "cpu").upscale(pixels) - expected).max() < 1 / 255
