"""Implements `convolt.load`, which turns a weight file into a model and a saved one into a program."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from convolt.errors import FileError, UsageError
from convolt.frontends.onnx import is_onnx_name, read_onnx
from convolt.models.model import Model, ModelTarget
from convolt.runtime.devices import canonical_name, open_device
from convolt.runtime.program import Program, precision_named, saved_program
from convolt.runtime.program_file import SavedFunction, holds_program, read_program
from convolt.runtime.sizes import memory_limit
from convolt.runtime.workspace import Workspace

if TYPE_CHECKING:
    from convolt.frontends.onnx.function import OnnxFunction
    from convolt.frontends.pytorch.exporting import ImportedModule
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
    An ONNX or .pt2 file gives a `Program` too, which takes the model's inputs in order.
    `max_memory`, in bytes or as text such as "512M", bounds the device memory that it takes.
    """
    if path := _program_path(source):
        if not (saved := read_program(path)).is_upscaler:
            return saved_program(saved, device, precision, max_memory)
        return _saved_upscaler(path, saved, target_of(device, precision, max_memory))
    from convolt.models.locating import locate  # late, as it brings the hub's names

    target = target_of(device, precision, max_memory)
    if path := _archive_path(source):
        return archive_program(path, target)
    if is_onnx_name(path := locate(source)):
        return onnx_program(read_onnx(path), target)
    return build_model(source, target)


def archive_program(path: Path, target: ModelTarget) -> Program:
    from convolt.frontends.pytorch import imported_program

    function, examples = _read_archive(path)
    device = open_device(target.device)
    workspace = Workspace(device, target.max_memory)
    return imported_program(function, examples, workspace, target.precision_on(device), target.fallback)


def _read_archive(path: Path) -> tuple[ImportedModule, tuple[Any, ...]]:
    from convolt.frontends.pytorch.archive import read_archive

    module, examples = read_archive(path)
    from convolt.frontends.pytorch.exporting import ImportedModule  # only now is PyTorch known to be there

    return ImportedModule(module, examples, path.name), examples


def _archive_path(source: object) -> Path | None:
    """Takes only a .pt2 file that was named on this machine, as loading one may run its code."""
    path = _local_path(source)
    return path if path and path.suffix.lower() == ".pt2" and os.path.isfile(path) else None  # noqa: PTH113


def _saved_upscaler(path: Path, saved: SavedFunction, target: ModelTarget) -> Model:
    from convolt.models.networks import saved_upscaler

    return saved_upscaler.build(path.name, saved, target)


def onnx_program(function: OnnxFunction, target: ModelTarget) -> Program:
    from convolt.frontends.onnx.program import OnnxProgram  # late, as it needs the package `onnx`

    device = open_device(target.device)
    return OnnxProgram(
        function, Workspace(device, target.max_memory), target.precision_on(device), target.fallback
    )


def target_of(device: str, precision: str | None, max_memory: int | str | None) -> ModelTarget:
    chosen = precision_named(precision) if precision is not None else None
    return ModelTarget(canonical_name(device), chosen, memory_limit(max_memory))


def _local_path(source: object) -> Path | None:
    is_path = isinstance(source, str | os.PathLike)
    return Path(os.path.expanduser(cast(str, source))) if is_path else None  # noqa: PTH111 (Path's can raise)


def _program_path(source: object) -> Path | None:
    path = _local_path(source)
    return path if path and holds_program(path) else None


def load_model(
    source: str | os.PathLike[str], device: str, precision: str | None, max_memory: int | str | None = None
) -> Model:
    return build_model(source, target_of(device, precision, max_memory))


def build_model(source: str | os.PathLike[str], target: ModelTarget) -> Model:
    # Imported late, as they bring Pillow, which `import convolt` should not wait for.
    from convolt.models.locating import locate
    from convolt.models.networks import networks
    from convolt.models.weights import Weights

    if holds_program(path := locate(source)):
        saved = read_program(path)
        try:
            return _saved_upscaler(path, saved, target)
        except FileError as error:
            raise UsageError(f"{source} holds a saved program, which `convolt run` runs; {error}") from None
    if is_onnx_name(path) or _archive_path(source):
        from convolt.models.networks import imported_upscaler

        network = read_onnx(path) if is_onnx_name(path) else _read_archive(path)[0]
        return imported_upscaler.build(path.name, cast(Any, network), target)
    weights = Weights.read(path)
    try:
        if found := _recognised(weights):
            return found[0].build(found[1], target)
    except FileError:  # it may be a variant that spandrel has, such as ESRGAN+
        with suppress(FileError):
            if model := _through_spandrel(weights, target):
                return model
        raise
    if model := _through_spandrel(weights, target):
        return model
    known = ", ".join(network.NAME for network in networks())
    raise FileError(
        f"{source} holds an unknown network ({weights.describe()}); convolt knows {known}, "
        "and with the extra convolt[spandrel] the upscalers that spandrel does"
    )


def _through_spandrel(weights: Weights, target: ModelTarget) -> Model | None:
    if not all(map(find_spec, ("spandrel", "torch"))):
        return None
    from convolt.models.networks import spandrel_upscaler

    return spandrel_upscaler.build(weights, target)


def network_name(path: Path) -> str | None:
    """Names the network that a weight file seems to hold, from its header alone."""
    from convolt.models.weights import Weights

    with suppress(FileError):
        if found := _recognised(Weights.read(path)):
            return found[0].NAME
    return None


def _recognised(weights: Weights) -> tuple[Network, Weights] | None:
    from convolt.models.networks import networks

    pairs = ((network, inner) for inner in weights.unwrapped() for network in networks())
    return next(((network, inner) for network, inner in pairs if network.recognises(inner)), None)
