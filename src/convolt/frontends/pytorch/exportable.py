"""Prepares a module for `torch.export`, which fails on some habits that are harmless in inference."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from convolt.errors import UsageError

_READ_DATA, _WRITE_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


def frozen_copy(module: Any) -> Any:
    """Copies the module, so that a later shape sees the same weights and the caller's stays as it was."""
    if scripted := next(
        (each for each in module.modules() if isinstance(each, torch.jit.ScriptModule)), None
    ):
        raise UsageError(
            f"{scripted.original_name} is a TorchScript module, which torch.export cannot trace: "
            "pass the module that it was made from, or export it with torch.onnx.export and load that file"
        )
    # `deepcopy` refuses computed tensors, such as those that `weight_norm` leaves on a layer.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about PyTorch's internals
            copied = copy.deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"from_torch cannot copy this {type(module).__name__}: {error}") from error
    with suppress(NotImplementedError):  # a module that was exported before has one mode only
        copied.eval()
    return copied.cpu().float().requires_grad_(False)


class Exportable(torch.nn.Module):  # type: ignore[misc]
    """Returns a module's tensors as one list, whatever they were nested in."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self._sizes = {
            (layer, name): buffer.item()
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.ndim == 0 and buffer.dtype == torch.int64 and name != "num_batches_tracked"
        }

    def forward(self, *inputs: Any) -> list[Any]:
        with self._known_sizes(), _FollowingData():
            return _tensors_in(self.module(*inputs))

    @contextmanager
    def _known_sizes(self) -> Iterator[None]:
        """Lets the trace know the integers that layers keep as buffers, as EnCodec's keep their paddings.

        It hides a buffer's value, but follows that of a tensor that is made while it runs.
        """
        known = {place: torch.tensor(value) for place, value in self._sizes.items()}
        hidden = {(layer, name): getattr(layer, name) for layer, name in known}
        for (layer, name), tensor in known.items():
            setattr(layer, name, tensor)
        try:
            yield
            for (layer, name), tensor in known.items():
                if getattr(layer, name) is not tensor or tensor._version:
                    raise TypeError(f"it changes its buffer {name}; pass that state in and return it")
        finally:
            for (layer, name), tensor in hidden.items():
                setattr(layer, name, tensor)


class _FollowingData(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Follows `tensor.data`, which hides values from a trace. SPAN merges its weights through it."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[Any, Any] = {}  # tensors are hashed by identity
        self._weights_read: set[Any] = set()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function == _WRITE_DATA:
            if args[0] in self._weights_read:
                raise TypeError("it changes a weight that it has read; pass that state in and return it")
            self._assigned[args[0]] = self._current(args[1])
            return None
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs or {}), self._current)
        return args[0].detach() if function == _READ_DATA else function(*args, **kwargs)

    def _current(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._assigned and isinstance(value, torch.nn.Parameter):
            self._weights_read.add(value)
        return self._assigned.get(value, value)


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):  # as the outputs of transformers and diffusers are
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, field) for field in value.__dataclass_fields__]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    if value is None:
        return []
    raise TypeError(f"it returns a {type(value).__name__}, where only tensors can be results")
