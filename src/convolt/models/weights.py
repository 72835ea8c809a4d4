"""Defines the handle through which a network reads its weights and settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from convolt.errors import FileError
from convolt.formats.checkpoint import Checkpoint, StoredTensor
from convolt.formats.json_file import read_json
from convolt.formats.quantized import Quantized
from convolt.formats.weight_files import read_checkpoint
from convolt.graph.node import Shape
from convolt.graph.tensor import Tensor, from_file

# What training code wraps a network in. Of two copies the averaged one is the better, so it comes first.
_WRAPPERS = (
    *("params_ema", "params-ema", "state_dict_ema", "model_ema", "generator_ema", "net_g_ema", "ema"),
    *("params", "state_dict", "model", "net", "network", "generator", "net_g", "netG", "G"),
    *("module", "_orig_mod"),  # from DataParallel and torch.compile
)

_MOST_WRAPPERS = 4

ShapePattern = Sequence[int | None]  # None stands for any size
_Values = NDArray[Any] | Quantized


@dataclass(frozen=True)
class Weights:
    """The tensors under a name prefix: `weights["body", 0].tensor("bias", [64])` reads `body.0.bias`."""

    checkpoint: Checkpoint
    prefix: str = ""
    _used: set[str] = field(default_factory=set)  # shared with the handles made from this one

    @classmethod
    def read(cls, path: Path) -> Weights:
        return cls(read_checkpoint(path))

    def unwrapped(self) -> Iterator[Weights]:
        """Yields these weights, and then each set of them that lies in one of training code's wrappers."""
        yield self
        children = self._children()
        for wrapper in _WRAPPERS:
            if wrapper in children and self.prefix.count(".") < _MOST_WRAPPERS:
                yield from self[wrapper].unwrapped()

    @property
    def metadata(self) -> Settings:
        """A GGUF file's keys. Other formats have none."""
        return Settings(self.checkpoint.path, self.checkpoint.metadata)

    def renamed(self, rename: Callable[[str], str]) -> Weights:
        """Returns the tensors under this prefix, with the names that `rename` gives them."""
        stored = self.checkpoint.tensors
        tensors = {rename(name.removeprefix(self.prefix)): stored[name] for name in self.names()}
        return Weights(replace(self.checkpoint, tensors=tensors))

    def with_pytorch_kernels(self, always: Sequence[str] = (), never: Sequence[str] = ()) -> Weights:
        """Undoes vision.cpp's channels-last ("cwhn") layout of 2-D kernels; other files pass unchanged.

        Whatever layout such a file declares, kernels with one of `always` in their name are channels-last,
        and those with one of `never` (transposed convolutions) are not.
        """
        architecture = self.metadata.get("general.architecture", "")
        layout = self.metadata.get(key := f"{architecture}.tensor_data_layout", "")
        if not layout:
            return self
        if layout not in ("whcn", "cwhn"):
            raise self.metadata.unusable(key)
        tensors = dict(self.checkpoint.tensors)
        for name, tensor in tensors.items():
            is_kernel = len(tensor.shape) == 4 and name.endswith("weight")
            is_marked = layout == "cwhn" or any(part in name for part in always)
            if is_kernel and is_marked and not any(part in name for part in never):
                # Kernels are square: [out, height, width, in], but [height, width, 1, out] if depthwise.
                axes = (0, 3, 1, 2) if tensor.shape[1] == tensor.shape[2] else (3, 2, 0, 1)
                shape = tuple(tensor.shape[axis] for axis in axes)
                tensors[name] = StoredTensor(shape, partial(_transposed, tensor, axes))
        return replace(self, checkpoint=replace(self.checkpoint, tensors=tensors))

    def __getitem__(self, parts: str | int | tuple[str | int, ...]) -> Weights:
        path = parts if isinstance(parts, tuple) else (parts,)
        return replace(self, prefix=self.prefix + "".join(f"{part}." for part in path))

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def names(self) -> list[str]:
        return [name for name in self.checkpoint.tensors if name.startswith(self.prefix)]

    def numbered(self) -> list[Weights]:
        """Lists the children 0, 1, 2 and so on, up to the first that has no tensors."""
        children = self._children()
        length = next(index for index in count() if str(index) not in children)
        return [self[index] for index in range(length)]

    def _children(self) -> set[str]:
        return {name.removeprefix(self.prefix).partition(".")[0] for name in self.names()}

    def shape(self, name: str, expected: ShapePattern) -> tuple[int, ...]:
        if name not in self:
            raise self.error(f"tensor {self.prefix + name!r} is missing")
        stored = self.checkpoint.tensors[self.prefix + name].shape
        shape = _from_ggml(stored, expected) if self.checkpoint.has_ggml_shapes else stored
        fits = len(shape) == len(expected) and all(
            size > 0 and wanted in (None, size) for size, wanted in zip(shape, expected, strict=True)
        )
        if not fits:
            pattern = ", ".join("any" if size is None else str(size) for size in expected)
            raise self.error(f"tensor {self.prefix + name!r} has shape {list(stored)}, not [{pattern}]")
        return shape

    def array(self, name: str, expected: ShapePattern) -> NDArray[Any]:
        """Reads a tensor's decoded values, for the little that a network computes on the host."""
        shape = self.shape(name, expected)
        return _decoded(self._read(name), shape)

    def tensor(self, name: str, expected: ShapePattern) -> Tensor:
        """Returns a decoded tensor as a constant, which leaves the host's memory once a device holds it."""
        return self._constant(name, expected, _decoded)

    def matrix(self, name: str, expected: ShapePattern) -> Tensor:
        """Returns a constant whose quantised blocks stay packed, for `ops.linear` and `ops.get_rows`."""
        return self._constant(name, expected, _packed)

    def _constant(
        self, name: str, expected: ShapePattern, convert: Callable[[_Values, Shape], _Values]
    ) -> Tensor:
        shape, read = self.shape(name, expected), self.checkpoint.tensors[self.prefix + name].read
        return from_file(
            convert(self._read(name), shape), lambda: convert(read(), shape), self.checkpoint.path
        )

    def _read(self, name: str) -> _Values:
        self._used.add(self.prefix + name)
        values = self.checkpoint.tensors[self.prefix + name].read()
        if not isinstance(values, Quantized) and values.dtype.kind != "f":
            raise self.error(f"tensor {self.prefix + name!r} holds {values.dtype}, not floats")
        return values

    def ignore(self, *starts: str) -> None:
        """Excuses from `require_all_used` the tensors whose names start so, if there are any."""
        self._used.update(name for name in self.names() if name.removeprefix(self.prefix).startswith(starts))

    def require_all_used(self, network: str) -> None:
        """Raises if a tensor was never read: that means a variant of the network, with other results."""
        for name in self.names():
            if name not in self._used and not name.endswith(".num_batches_tracked"):
                raise self.error(f"tensor {name!r} has no place in {network}, so this is another network")

    def settings(self, file_name: str) -> Settings:
        """Reads a JSON file beside the weights. The settings are empty if there is none."""
        path = self.checkpoint.path.with_name(file_name)
        values = read_json(path) if path.exists() else {}
        if not isinstance(values, dict):
            raise FileError(f"cannot read {path}: it holds no JSON object")
        return Settings(path, values)

    def describe(self) -> str:
        """Describes the file, for the message about a network that nothing recognises."""
        names = self.names()
        found = f"{len(names)} tensors, such as {names[0]!r}" if names else "no tensors"
        model_type = self.settings("config.json").values.get("model_type")
        model_type = self.metadata.values.get("general.architecture", model_type)
        return f"model type {model_type!r:.80}, {found}" if model_type else found

    def error(self, problem: str) -> FileError:
        return FileError(f"{self.checkpoint.path}: {problem}")


def _decoded(values: _Values, shape: Shape) -> NDArray[Any]:
    return (values.dequantize() if isinstance(values, Quantized) else values).reshape(shape)


def _packed(values: _Values, shape: Shape) -> _Values:
    if isinstance(values, Quantized) and values.dtype != "bf16":
        return Quantized(values.data, values.dtype, shape)
    return _decoded(values, shape)


def _transposed(tensor: StoredTensor, axes: Sequence[int]) -> NDArray[Any]:
    return _decoded(tensor.read(), tensor.shape).transpose(axes)


def _from_ggml(shape: tuple[int, ...], expected: ShapePattern) -> tuple[int, ...]:
    """Restores a shape that ggml stored: it drops leading 1s, and folds a 3-D kernel's first two axes."""
    while len(shape) > len(expected) and shape[0] == 1:
        shape = shape[1:]
    if len(shape) == 4 and len(expected) == 5:
        outputs, inputs = expected[:2]
        if inputs and shape[0] % inputs == 0:
            return (shape[0] // inputs, inputs, *shape[1:])
        if outputs and shape[0] % outputs == 0:
            return (outputs, shape[0] // outputs, *shape[1:])
        return shape
    return (1,) * (len(expected) - len(shape)) + shape


@dataclass(frozen=True)
class Settings:
    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, default: Any, kinds: type | tuple[type, ...] | None = None) -> Any:
        """Returns a setting or its default. The value must be of the default's type, or one of `kinds`."""
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kinds or type(default)) or not _is_moderate(value):
            raise self.unusable(key)
        return value

    def unusable(self, key: str) -> FileError:
        return FileError(f"{self.path}: convolt cannot use {key} = {self.values.get(key)!r:.80}")


def _is_moderate(value: Any) -> bool:
    """Says whether a value's numbers are of a sane size. JSON can hold NaN, and integers beyond any float."""
    if isinstance(value, list):
        return all(map(_is_moderate, value))
    return not isinstance(value, int | float) or abs(value) < 2**63
