"""`convolt tune` on layers that the device cannot take whole."""

import json
from dataclasses import replace

import pytest
from support import uniform
from support.commands import run_command
from support.memory import Watch

import convolt
from convolt import ops
from convolt.backends.gpu import launch, splitting
from convolt.harness.tuning import race, rivals
from convolt.runtime.devices import open_device

WEIGHT = uniform(16, 16, 3, 3)


@pytest.fixture
def tune(gpu, tmp_path, monkeypatch, capsys):
    """Tunes a convolution on images of some sides, with one kernel to time and no clock."""
    monkeypatch.setenv("CONVOLT_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(open_device(gpu), "winners", {})
    monkeypatch.setattr(race, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(race, "WORTH_TRYING", 1)
    monkeypatch.setattr(rivals.Bench, "seconds", lambda self, batch: 1.0)

    def run(*sides):
        program, path = (
            convolt.compile(lambda x: ops.conv2d(x, WEIGHT, padding=1), "cpu"),
            tmp_path / "a.gguf",
        )
        for side in sides:
            program(uniform(1, 16, side, side))
        program.save(path)
        status, out, err = run_command(capsys, "tune", "-b", gpu, "-m", str(path), "--output", "json")
        return status, [json.loads(line)["layer"] for line in out.splitlines()], err

    return run


def test_a_layer_past_the_indices_is_tuned_by_its_parts(gpu, tune, monkeypatch):
    device = open_device(gpu)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_index=2**19))
    for module in launch, splitting:
        monkeypatch.setattr(module, "MAX_INDEX", 2**19)
    status, layers, err = tune(192)
    assert status == 0 and layers, err


def test_a_layer_that_does_not_fit_is_passed_over(gpu, tune, monkeypatch):
    Watch(open_device(gpu), monkeypatch, capacity=2**18)
    status, layers, err = tune(64, 12)
    assert (status, len(layers)) == (0, 1)
    assert "passed over conv at f32" in err and "refused" in err
    status, _, err = tune(64)
    assert status == 1 and "nothing was tuned" in err
