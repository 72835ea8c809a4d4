"""Puts the GPU kernels and the ggml plugins into a wheel, built, so that its users need no compiler."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A bare package in place of convolt/__init__.py, whose imports a build environment lacks.
        package = types.ModuleType("convolt")
        package.__path__ = [str(Path(self.root, "src", "convolt"))]
        sys.modules["convolt"] = package
        importlib.import_module("convolt.backends.gpu.build.builder").build()
        importlib.import_module("convolt.frontends.ggml.plugin.build").build_all()
