"""Upscalers of one channel, as made for manga and scans, against spandrel."""

import numpy as np
import pytest
from support.oracles import run_oracle

import convolt

ORACLE = """
import spandrel
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN

pixels = numpy.random.default_rng(0).integers(0, 256, (12, 20, 3), numpy.uint8)
numpy.save("pixels.npy", pixels)
esrgan = ESRGAN(in_nc=1, out_nc=1, num_filters=8, num_blocks=1, scale=2)
compact = Compact(num_in_ch=1, num_out_ch=1, num_feat=8, num_conv=2, upscale=2)
for name, network in ("esrgan", esrgan), ("compact", compact):
    tensors = network.state_dict()
    for key, tensor in tensors.items():
        tensor *= 2 if name == "esrgan" and key.endswith("weight") else 1
    list(tensors.values())[-1][:] = 0.5 * (name == "esrgan")
    torch.save(tensors, f"{name}.pth")
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[:, None] / 255
    result = spandrel.ModelLoader().load_from_file(f"{name}.pth")(planes)
    numpy.save(f"{name}.npy", result[:, 0].permute(1, 2, 0) * 255)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_oracle(ORACLE, folder := tmp_path_factory.mktemp("grey"))
    return folder


@pytest.mark.parametrize("name", ["esrgan", "compact"])
def test_grey_stays_grey_and_each_colour_goes_by_itself(folder, device, name):
    model, pixels = convolt.load(folder / f"{name}.pth", device, "f32"), np.load(folder / "pixels.npy")
    expected = np.load(folder / f"{name}.npy")
    assert expected.std() > 5
    np.testing.assert_allclose(model.upscale(pixels[..., 0]), expected[..., 0], atol=0.6)
    np.testing.assert_allclose(model.upscale(pixels), expected, atol=0.6)
