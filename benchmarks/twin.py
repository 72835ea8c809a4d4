"""Builds a twin of the convolution kernels that reads its geometry at run time.

The sources are rewritten mechanically: each of the specialisation constants for channels, groups, taps,
stride, dilation and padding becomes a field of the argument block. Types and epilogues stay specialised.
Run this ahead of `measure.py` if the machine that measures has no Slang.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from convolt.backends.base import Launch, Precision
from convolt.backends.gpu.device import GpuDevice
from convolt.backends.gpu.host import Host
from convolt.backends.gpu.launch import GpuLaunch
from convolt.backends.gpu.library import Kernel, Language, library
from convolt.backends.gpu.sources import SOURCE_FOLDER
from convolt.errors import Error, UsageError
from convolt.graph.node import Op
from convolt.graph.step import Step

FOLDER = Path(__file__).with_name("twin-library")
PREFIX = "conv_"
GEOMETRY_IDS = range(1, 17)

_CONSTANT = re.compile(r"\[vk::constant_id\((\d+)\)\] (?:public )?const int (\w+) = \d+;")
_ARGUMENTS = re.compile(r"^ConstantBuffer<(\w+)> args;$", re.MULTILINE)
_REWRITER = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


@dataclass(frozen=True, eq=False)
class TwinKernel(Kernel):
    path: Path = Path()

    def code(self, language: Language) -> bytes:
        return self.path.read_bytes()


class TwinDevice(GpuDevice):
    """Selects as the product does, then launches each convolution kernel's twin in its place."""

    def __init__(self, host: Host, folder: Path = FOLDER) -> None:
        if host.capabilities.language != "spv":
            raise UsageError("the twin is built for Vulkan only")
        super().__init__(host)
        self._folder = folder
        self._twins: dict[str, TwinKernel] = {}

    def select(
        self, step: Step[Op], precision: Precision, familiar: Set[str] = frozenset()
    ) -> Sequence[Launch]:
        return [
            self._twinned(launch) if isinstance(launch, GpuLaunch) and _has_twin(launch.variant) else launch
            for launch in super().select(step, precision, familiar)
        ]

    def _twinned(self, launch: GpuLaunch) -> GpuLaunch:
        name = launch.variant.name
        if name not in self._twins:
            self._twins[name] = _read(launch.variant, self._folder)
        twin = self._twins[name]
        fields = {f"own.{path}": value for path, value in launch.fields.items()}
        fields |= {key: value for key, value in launch.constants.items() if key in twin.arguments}
        addresses = {f"own.{path}": position for path, position in launch.addresses.items()}
        return replace(launch, kernel=f"{name}_twin", variant=twin, fields=fields, addresses=addresses)


def build(folder: Path = FOLDER, wanted: Callable[[Kernel], bool] = lambda kernel: True) -> int:
    """Compiles what is stale, and returns how many variants that was."""
    twinned = [kernel for kernel in library() if _has_twin(kernel) and wanted(kernel)]
    stale = [kernel for kernel in twinned if not _stem(kernel, folder).with_suffix(".json").exists()]
    if stale:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            sources = Path(shutil.copytree(SOURCE_FOLDER, Path(scratch, "kernels")))
            _rewrite(sources)
            for kernel in stale:
                _compile(kernel, sources, folder)
    return len(stale)


def _has_twin(kernel: Kernel) -> bool:
    return kernel.family.startswith(PREFIX)


def _stem(kernel: Kernel, folder: Path) -> Path:
    return folder / f"{kernel.name}-{kernel.digest}{_REWRITER}"


def _rewrite(sources: Path) -> None:
    """Rewrites the sources so that each geometry constant is a function that reads a kernel's arguments."""
    module = sources / "modules" / "convolution.slang"
    text = module.read_text("utf-8")
    names = [name for number, name in _CONSTANT.findall(text) if int(number) in GEOMETRY_IDS]
    if len(names) != len(GEOMETRY_IDS):
        raise Error(f"{module.name} no longer declares its geometry as the twin expects")
    use = re.compile(rf"\b({'|'.join(names)})\b")
    text = _CONSTANT.sub(
        lambda match: f"public extern int {match[2]};" if match[2] in names else match[0], text
    )
    module.write_text(use.sub(r"\1()", text), "utf-8")

    block = [
        rf"struct Block {{ \1 own; {' '.join(f'int {name};' for name in names)} }}",
        "ConstantBuffer<Block> block;",
        "#define args block.own",
        *(f"export int {name}() {{ return block.{name}; }}" for name in names),
    ]
    for source in sources.glob(f"{PREFIX}*.slang"):
        text = use.sub(r"\1()", source.read_text("utf-8"))
        source.write_text(_ARGUMENTS.sub("\n".join(block), text), "utf-8")


def _compile(kernel: Kernel, sources: Path, folder: Path) -> None:
    from convolt.backends.gpu.build.logical_copies import expand_logical_copies
    from convolt.backends.gpu.build.reflection import Module
    from convolt.backends.gpu.build.slang import compile_kernel

    code = expand_logical_copies(
        compile_kernel(sources / f"{kernel.family}.slang", kernel.parameters, "spirv")
    )
    for old in folder.glob(f"{kernel.name}-*"):
        old.unlink()
    _stem(kernel, folder).with_suffix(".spv").write_bytes(code)
    _stem(kernel, folder).with_suffix(".json").write_text(json.dumps(Module(code).describe()), "utf-8")


def _read(kernel: Kernel, folder: Path) -> TwinKernel:
    stem = _stem(kernel, folder)
    if not stem.with_suffix(".json").exists():
        raise Error(f"the twin of {kernel.name} is missing or stale: run python benchmarks/twin.py")
    described = json.loads(stem.with_suffix(".json").read_text("utf-8"))
    code = stem.with_suffix(".spv")
    return TwinKernel(
        kernel.name, kernel.family, kernel.parameters, stem.name, ["spv"], **described, path=code
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"built {build()} variants in {FOLDER}")
