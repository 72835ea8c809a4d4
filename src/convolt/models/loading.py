"""Implements `convolt.load`, which turns a weight file into a model and a saved one into a program."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from convolt.errors import FileError, UsageError
from convolt.frontends.onnx import is_onnx_name, read_onnx
from convolt.models.model import Model, ModelTarget
from convolt.runtime.devices import canonical_name, open_device
from convolt.runtime.program import Program, precision_named, saved_program
from convolt.runtime.program_file import holds_program, read_program
from convolt.runtime.sizes import memory_limit
from convolt.runtime.workspace import Workspace

if TYPE_CHECKING:
    from convolt.frontends.onnx.function import OnnxFunction
    from convolt.models.networks import Network
    from convolt.models.weights import Weights


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    precision: str | None = None,
    max_memory: int | str | None = None,
) -> Model | Program:
    """Loads a folder, a weight file, or an id or address on the Hugging Face hub, and detects the network.

    Without a `precision`, it runs at f16 on a device with matrix units and at f32 on any other.
    A file from `Program.save` gives a `Program`, by default at the precision that it was saved with.
    An ONNX file gives a `Program` too, which takes the model's inputs in order.
    `max_memory`, in bytes or as text such as "512M", bounds the device memory that it takes.
    """
    if path := _program_path(source):
        return saved_program(read_program(path), device, precision, max_memory)
    from convolt.models.locating import locate  # late, as it brings the hub's names

    target = target_of(device, precision, max_memory)
    return (
        onnx_program(read_onnx(path), target)
        if is_onnx_name(path := locate(source))
        else build_model(source, target)
    )


def onnx_program(function: OnnxFunction, target: ModelTarget) -> Program:
    from convolt.frontends.onnx.program import OnnxProgram  # late, as it needs the package `onnx`

    device = open_device(target.device)
    return OnnxProgram(
        function, Workspace(device, target.max_memory), target.precision_on(device), target.fallback
    )


def target_of(device: str, precision: str | None, max_memory: int | str | None) -> ModelTarget:
    chosen = precision_named(precision) if precision is not None else None
    return ModelTarget(canonical_name(device), chosen, memory_limit(max_memory))


def _program_path(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    return path if holds_program(path) else None


def load_model(
    source: str | os.PathLike[str], device: str, precision: str | None, max_memory: int | str | None = None
) -> Model:
    if _program_path(source):
        raise UsageError(f"{source} holds a saved program; `convolt run` runs it")
    return build_model(source, target_of(device, precision, max_memory))


def build_model(source: str | os.PathLike[str], target: ModelTarget) -> Model:
    # Imported late, as they bring Pillow, which `import convolt` should not wait for.
    from convolt.models.locating import locate
    from convolt.models.networks import NETWORKS
    from convolt.models.weights import Weights

    if is_onnx_name(path := locate(source)):
        from convolt.models.networks import imported_upscaler

        return imported_upscaler.build(path.name, cast(Any, read_onnx(path)), target)
    weights = Weights.read(path)
    if found := _recognised(weights):
        return found[0].build(found[1], target)
    known = ", ".join(network.NAME for network in NETWORKS)
    raise FileError(f"{source} holds an unknown network ({weights.describe()}); convolt knows {known}")


def network_name(path: Path) -> str | None:
    """Names the network that a weight file seems to hold, from its header alone."""
    from convolt.models.weights import Weights

    with suppress(FileError):
        if found := _recognised(Weights.read(path)):
            return found[0].NAME
    return None


def _recognised(weights: Weights) -> tuple[Network, Weights] | None:
    from convolt.models.networks import NETWORKS

    pairs = ((network, inner) for inner in weights.unwrapped() for network in NETWORKS)
    return next(((network, inner) for network, inner in pairs if network.recognises(inner)), None)
