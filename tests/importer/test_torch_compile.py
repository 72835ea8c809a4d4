"""`torch.compile` with convolt as its backend."""

import tomllib

import pytest
import torch
from support import ROOT
from torch import nn

import convolt
from convolt.frontends.pytorch import dynamo


class Broken(nn.Module):
    """Has a graph break, and a result that is no float."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Linear(8, 5)

    def forward(self, x):
        y = self.first(x).flatten(2).mean(2)
        scores = self.second(y if y.sum().item() > 0 else -y)
        return {"scores": scores, "best": scores.argmax(1)}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_new_shapes_graph_breaks_and_changed_weights(device, monkeypatch):
    runs, original = [], convolt.Program.__call__
    monkeypatch.setattr(
        convolt.Program, "__call__", lambda *call: runs.append(call[0].device) or original(*call)
    )
    module = Broken().eval()
    compiled = torch.compile(module, backend=dynamo.backend, options={"device": device, "fallback": False})
    with torch.no_grad():
        for shape in (1, 3, 8, 8), (2, 3, 9, 12), (3, 3, 7, 5), (1, 3, 8, 8):
            x = torch.rand(shape)
            torch.testing.assert_close(compiled(x), module(x))
            module.second.weight *= -2
    assert runs == [device] * 8


def test_a_call_that_needs_gradients_is_refused():
    with pytest.raises(convolt.UsageError, match="no_grad"):
        torch.compile(nn.Linear(2, 2), backend=dynamo.backend)(torch.rand(1, 2))


def test_it_is_registered_by_name():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert points["torch_dynamo_backends"] == {"convolt": f"{dynamo.__name__}:backend"}
