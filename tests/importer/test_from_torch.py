import tracemalloc

import numpy as np
import pytest
import torch
from support import nmse, uniform
from torch import nn

import convolt
from convolt.formats.dtypes import F32
from convolt.frontends.pytorch.exporting import ImportedModule
from convolt.graph.definitions.leaves import Constant
from convolt.graph.trace import TensorType, trace


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Conv2d(7, 8, 3, padding=1)

    def forward(self, frame, state):
        keep, new = self.gates(torch.cat([frame, state], 1)).chunk(2, 1)
        state = keep.sigmoid() * state + new.tanh()
        return {"picture": state.mean(1), "nothing": None, "state": (state,)}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        return self.total * 2


@torch.no_grad()
def test_state_stays_on_the_device(device):
    torch.manual_seed(0)
    cell, state = Recurrent(), torch.zeros(1, 4, 6, 6)
    step, expected = (
        convolt.from_torch(cell, uniform(1, 3, 6, 6), state, device=device, fallback=False),
        state,
    )
    for seed in range(3):
        frame = torch.from_numpy(uniform(1, 3, 6, 6, seed=seed))
        picture, state = step(frame, state, keep=True)
        (expected,) = cell(frame, expected)["state"]
        assert isinstance(state, convolt.DeviceArray)
    assert max(nmse(state, expected), nmse(picture, expected.mean(1))) < 1e-9


@torch.no_grad()
def test_a_new_size_uses_the_weights_as_they_were_imported(device):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.AdaptiveAvgPool2d(2))
    program = convolt.from_torch(network, uniform(1, 3, 8, 8), device=device, fallback=False)
    assert network.training
    x = torch.from_numpy(uniform(2, 3, 10, 14))
    expected = network.eval()(x)
    network[0].weight.zero_()
    assert nmse(program(x), expected) < 1e-9


def test_a_weight_becomes_a_constant_once_for_all_its_uses_and_shapes():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(self.layer(x)) @ self.layer.weight.T + torch.tensor([float(len(x))])

    network = Shared().requires_grad_(False)
    function = ImportedModule(network, [uniform(2, 4)])

    def weights(rows):
        nodes = trace(function, [TensorType((rows, 4), F32)]).graph.nodes()
        return {node for node in nodes if isinstance(node.op, Constant) and node.size > 1}

    assert len(weights(2)) <= 3
    assert weights(2) == weights(3) == weights(2)
    for rows in 2, 3:
        x = torch.from_numpy(uniform(rows, 4))
        assert nmse(convolt.compile(function, "cpu")(x), network(x)) < 1e-9


def test_the_weights_of_the_modules_copy_are_not_copied_again():
    layer, x = nn.Linear(1024, 1024), uniform(2, 1024)
    convolt.from_torch(layer, x, device="cpu")  # so that PyTorch has imported all that it needs
    tracemalloc.start()  # which sees NumPy's memory, and not PyTorch's
    try:
        program = convolt.from_torch(layer, x, device="cpu")
        program.explain(x[:1])
        assert tracemalloc.get_traced_memory()[1] < layer.weight.nbytes
    finally:
        tracemalloc.stop()


@torch.no_grad()
def test_integer_inputs_and_recurrent_layers():
    torch.manual_seed(0)
    network, tokens = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 5)), torch.tensor([[1], [8], [3]])
    outputs, (hidden, cell) = network(tokens)
    results = convolt.from_torch(network, tokens, device="cpu")(tokens)
    assert max(nmse(*pair) for pair in zip(results, (outputs, hidden, cell), strict=True)) < 1e-9


def test_one_error_lists_every_missing_op_and_where_it_is():
    functions = [lambda x: x.lgamma(), lambda x: x.median(), lambda x: x.lgamma() + torch.randn(3)]
    with pytest.raises(convolt.UnsupportedError) as caught:
        convolt.from_torch(nn.Sequential(*map(Calls, functions)), torch.ones(3), device="cpu")
    assert str(caught.value) == (
        "Sequential needs what convolt lacks: lgamma in 0 (Calls), 2 (Calls); median in 1 (Calls); "
        "randn (random numbers) in 2 (Calls)"
    )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Counter(), "a change to the module's state .* in total"),
        (Calls(lambda x: x if x.sum() > 0 else -x), "torch.export cannot trace Calls"),
        (Calls(lambda x: x.long()[None] @ x.long()), r"matmul \(on integers or booleans\) in Calls.forward"),
        (Calls(lambda x: x[x > 0] * 2), r"index \(by booleans\) in Calls.forward"),
    ],
)
def test_what_cannot_be_imported_is_refused(module, message):
    with pytest.raises(convolt.UnsupportedError, match=message):
        convolt.from_torch(module, torch.ones(3), device="cpu")


def test_wrong_calls():
    x = np.ones(3, np.float32)
    with pytest.raises(convolt.UsageError, match=r"needs a torch\.nn\.Module"):
        convolt.from_torch(torch.relu, x)
    with pytest.raises(convolt.UsageError, match="an example of each input"):
        convolt.from_torch(nn.ReLU())
    with pytest.raises(convolt.UsageError, match="one tensor or array, not tuple"):
        convolt.from_torch(nn.ReLU(), (x, x))
    with pytest.raises(convolt.UsageError, match="imported with 1 inputs, not 2"):
        convolt.from_torch(nn.ReLU(), x, device="cpu")(x, x)
