"""Rules for recurrent layers, which are unrolled in time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from convolt import ops
from convolt.frontends.onnx.rules.table import NodeCall, rule
from convolt.frontends.onnx.values import refuse_unless
from convolt.graph.tensor import Tensor, as_tensor

State = list[Tensor]  # the hidden state, and for an LSTM the cell's
Cell = Callable[[Tensor, State], State]  # takes the input's share of the gates

_LENGTHS, _FIRST_STATE, _PEEPHOLES = 4, 5, 7  # among the inputs
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@rule("RNN", "GRU", "LSTM")
def _recurrent(call: NodeCall) -> list[Tensor]:
    usual, swap = _USUAL_ACTIVATIONS[call.op], call["layout"] or 0
    refuse_unless((call["activations"] or usual) in (usual, usual * 2), "with other activations")
    refuse_unless(not call["clip"] and not call["input_forget"], "with clipping or coupled gates")
    x, weights, recurrent = call.tensor().transpose(0, swap), call.tensor(1), call.tensor(2)
    steps, batch, _ = x.shape
    directions, gates, size = recurrent.shape
    refuse_unless(not call.has(_LENGTHS) or np.all(call.array(_LENGTHS) == steps), "with unequal lengths")
    biases = call.tensor(3) if call.has(3) else as_tensor(np.zeros((directions, 2 * gates), np.float32))
    first_states = [
        call.tensor(slot).transpose(0, swap)
        if call.has(slot)
        else as_tensor(0.0).expand(directions, batch, size)
        for slot in range(_FIRST_STATE, _FIRST_STATE + 1 + (call.op == "LSTM"))
    ]

    sequences, last_states = [], []
    for way in range(directions):
        inputs = ops.linear(x, weights[way], biases[way, :gates])
        cell, state = (
            _cell(call, way, recurrent[way], biases[way, gates:]),
            [each[way] for each in first_states],
        )
        hidden = {}
        for step in range(steps)[:: -1 if way or call["direction"] == "reverse" else 1]:
            hidden[step] = (state := cell(inputs[step], state))[0]
        sequences.append(ops.stack([hidden[step] for step in range(steps)]))
        last_states.append(state)
    outputs = ops.stack(sequences, 1)
    lasts = (ops.stack(each).transpose(0, swap) for each in zip(*last_states, strict=True))
    return [outputs.permute(2, 0, 1, 3) if swap else outputs, *lasts]


def _cell(call: NodeCall, way: int, weight: Tensor, bias: Tensor) -> Cell:
    size = weight.shape[1]

    def plain(x: Tensor, state: State) -> State:
        return [ops.tanh(x + ops.linear(state[0], weight, bias))]

    def gru(x: Tensor, state: State) -> State:
        (hidden,), gated = state, 2 * size
        update, reset = ops.chunk(
            ops.sigmoid(x[:, :gated] + ops.linear(hidden, weight[:gated], bias[:gated])), 2, 1
        )
        if call["linear_before_reset"]:
            recalled = reset * ops.linear(hidden, weight[gated:], bias[gated:])
        else:
            recalled = ops.linear(reset * hidden, weight[gated:], bias[gated:])
        return [(1 - update) * ops.tanh(x[:, gated:] + recalled) + update * hidden]

    def lstm(x: Tensor, state: State) -> State:
        def gate(sums: Tensor, number: int, memory: Tensor) -> Tensor:
            if call.has(_PEEPHOLES):
                sums = sums + memory * call.tensor(_PEEPHOLES)[way, number * size : (number + 1) * size]
            return ops.sigmoid(sums)

        hidden, memory = state
        entering, leaving, staying, new = ops.chunk(x + ops.linear(hidden, weight, bias), 4, 1)
        memory = gate(staying, 2, memory) * memory + gate(entering, 0, memory) * ops.tanh(new)
        return [gate(leaving, 1, memory) * ops.tanh(memory), memory]

    return {"RNN": plain, "GRU": gru, "LSTM": lstm}[call.op]
