"""A device that is lost, and a user who loses patience."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support.commands import run_command
from support.upscalers import nearest_tensors

import convolt
from convolt.runtime.devices import open_device

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
DOUBLED = PIXELS.repeat(2, 0).repeat(2, 1)


class Losing:
    """The Vulkan library, in which one function reports a lost device once `calls` have gone through."""

    def __init__(self, function, monkeypatch):
        import vulkan

        self._library, self._function, self.calls = vulkan.lib, function, None
        self._lost = vulkan.VK_ERROR_DEVICE_LOST
        monkeypatch.setattr(vulkan, "lib", self)

    def __getattr__(self, name):
        real = getattr(self._library, name)
        if name != self._function or self.calls is None:
            return real
        self.calls -= 1
        if self.calls >= 0:
            return real
        self.calls = None
        # The wait is real, or the test would free memory that a healthy device is using.
        return lambda *call: (real(*call) if name == "vkWaitForFences" else None, self._lost)[1]


@pytest.fixture
def weights(tmp_path):
    save_file(nearest_tensors(2), tmp_path / "nearest.safetensors")
    return tmp_path / "nearest.safetensors"


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_lost_device_is_a_typed_error_and_can_be_opened_again(gpu, weights, function, monkeypatch):
    model, lost = convolt.load(weights, gpu), open_device(gpu)
    library = Losing(function, monkeypatch)
    model.upscale(PIXELS, tile=32)
    library.calls = 2
    with pytest.raises(convolt.DeviceError, match=f"{gpu} .* was lost: its driver"):
        model.upscale(PIXELS, tile=32)
    with pytest.raises(convolt.DeviceError, match="was lost earlier; load or compile again"):
        model.upscale(PIXELS, tile=32)
    np.testing.assert_array_equal(convolt.load(weights, gpu).upscale(PIXELS, tile=32), DOUBLED)
    assert open_device(gpu) is not lost


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_command_whose_device_is_lost_fails_and_saves_nothing(
    gpu, weights, function, tmp_path, monkeypatch, capsys
):
    photo, output = tmp_path / "photo.png", tmp_path / "out" / "big.png"
    Image.fromarray(PIXELS).save(photo)
    Losing(function, monkeypatch).calls = 3
    arguments = ["upscale", photo, "-m", weights, "-o", output, "--tile", 16, "-b", gpu]
    status, _, err = run_command(capsys, *arguments)
    assert status == 1
    assert "was lost" in err
    assert list(output.parent.iterdir()) == []


ENDLESS = """
import sys, numpy as np, convolt
from convolt import ops
weight = np.zeros((64, 64, 3, 3), np.float32)
def endless(x, layers):
    for _ in range(layers):
        x = ops.conv2d(x, weight, padding=1) + 1
    return x
program, x = convolt.compile(endless, sys.argv[1]), np.zeros((1, 64, 384, 384), np.float32)
program._compiled.prepare(convolt.runtime.compiled_function.split_arguments((x, 60))[0])
try:
    print("running", flush=True)
    while True:
        program(x, 60)
except KeyboardInterrupt:
    print("stopped", flush=True)
print(program(x[..., :4, :4], 1).mean())
"""


@pytest.mark.slow("gpu")
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGINT to send")
def test_ctrl_c_gets_into_a_long_run_and_leaves_the_program_usable(device):
    """One call is 650 GFLOP, which takes a software driver many minutes."""
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS, device], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0].split() == ["stopped", "1.0"]
        finally:
            child.kill()
