"""The backend of `torch.compile(module, backend="convolt")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from convolt.errors import UsageError
from convolt.frontends.pytorch import from_torch
from convolt.recent import Recent
from convolt.runtime.program import Program

_OPTIONS = ("device", "precision", "fallback")
_KEPT_PROGRAMS = 8


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of the graphs between a module's breaks. `options` are those of `convolt.compile`."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise UsageError(f"convolt's options are {', '.join(_OPTIONS)}, not {unknown[0]!r}")
    return _CompiledGraph(graph, dict(options or {}))


class _WithWeights(torch.nn.Module):  # type: ignore[misc]
    """PyTorch passes a graph its weights with every call. Here they are buffers, so they become constants."""

    def __init__(self, graph: Any, arguments: Sequence[Any], is_weight: Sequence[bool]) -> None:
        super().__init__()
        self.graph, self._is_weight = graph, is_weight
        for at, argument in enumerate(arguments):
            if is_weight[at]:
                self.register_buffer(f"weight_{at}", argument.detach())

    def forward(self, *inputs: Any) -> Any:
        given = iter(inputs)
        arguments = [
            getattr(self, f"weight_{at}") if own else next(given) for at, own in enumerate(self._is_weight)
        ]
        return self.graph(*arguments)


def _without_examples(graph: Any) -> Any:
    """Returns the graph without the stand-ins for tensors in its notes, which cannot be copied."""
    plain = torch.fx.Graph()
    plain.output(plain.graph_copy(graph.graph, {}))
    for node in plain.nodes:
        node.meta = {}
    return torch.fx.GraphModule(graph, plain)


class _CompiledGraph:
    def __init__(self, graph: Any, options: dict[str, Any]) -> None:
        self._graph, self._options = _without_examples(graph), options
        nodes = graph.graph.find_nodes(op="placeholder")
        self._is_weight = [any(word in node.name for word in ("_parameters_", "_buffers_")) for node in nodes]
        # The weights are kept beside their program, so that no other tensor can take their ids.
        self._programs: Recent[tuple[tuple[int, int], ...], tuple[Program, list[Any]]] = Recent(
            _KEPT_PROGRAMS
        )
        (output,) = graph.graph.find_nodes(op="output")
        examples = [node.meta["example_value"] for node in output.args[0]]
        if not all(map(torch.is_tensor, examples)):
            raise UsageError("convolt compiles graphs that give only tensors")
        self._result_kinds = [(example.device, example.dtype) for example in examples]

    def __call__(self, *arguments: Any) -> list[Any]:
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
            raise UsageError("convolt computes no gradients: call the module under `torch.no_grad()`")
        pairs = list(zip(arguments, self._is_weight, strict=True))
        weights = [each for each, is_weight in pairs if is_weight]
        inputs = [each.cpu() if torch.is_tensor(each) else each for each, is_weight in pairs if not is_weight]
        key = tuple((id(each), 0 if each.is_inference() else each._version) for each in weights)
        if key not in self._programs:
            module = _WithWeights(self._graph, arguments, self._is_weight)
            self._programs[key] = from_torch(module, *inputs or [0], **self._options), weights
        returned = self._programs.use(key)[0](*inputs or [0])
        results = returned if isinstance(returned, tuple) else [returned]
        return [torch.from_numpy(x).to(*kind) for x, kind in zip(results, self._result_kinds, strict=True)]
