"""A GPU whose matrix kernels are compiled again from changed sources."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from convolt.backends.gpu.build.logical_copies import expand_logical_copies
from convolt.backends.gpu.build.slang import compile_kernel
from convolt.backends.gpu.sources import SOURCE_FOLDER


class RewritingHost:
    def __init__(self, host, folder, rewrite, **capabilities):
        """Copies and changes the sources. `rewrite` maps a source's stem and text to its new text."""
        self._host, self.capabilities = host, replace(host.capabilities, **capabilities)
        self._sources = Path(shutil.copytree(SOURCE_FOLDER, folder / "kernels"))
        for source in self._sources.rglob("*.slang"):
            source.write_text(rewrite(source.stem, source.read_text("utf-8")), "utf-8")
        self._code = functools.cache(self._compile)

    def __getattr__(self, name):
        return getattr(self._host, name)

    def create_pipeline(self, kernel, constants):
        if kernel.matrix_size:
            code = self._code(kernel)
            kernel = SimpleNamespace(
                name=kernel.name, matrix_size=kernel.matrix_size, code=lambda language: code
            )
        return self._host.create_pipeline(kernel, constants)

    def _compile(self, kernel):
        source = self._sources / f"{kernel.family}.slang"
        return expand_logical_copies(compile_kernel(source, kernel.parameters, "spirv"))
