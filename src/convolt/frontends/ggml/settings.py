"""The user's choices, which reach the plugin and its worker as environment variables."""

from __future__ import annotations

import os
from dataclasses import dataclass

from convolt.errors import UsageError
from convolt.runtime.program import precision_named
from convolt.runtime.sizes import memory_limit

REPORTS_VARIABLE = "CONVOLT_GGML_REPORTS"  # a folder in which plugins and workers say what they did


@dataclass(frozen=True)
class BackendSettings:
    device: str = "auto"
    precision: str | None = None
    max_memory: int | None = None
    fallback: bool = True

    def as_variables(self) -> dict[str, str]:
        return {
            "CONVOLT_GGML_DEVICE": self.device,
            "CONVOLT_GGML_PRECISION": self.precision or "auto",
            "CONVOLT_GGML_MAX_MEMORY": str(self.max_memory or "auto"),
            "CONVOLT_GGML_FALLBACK": "on" if self.fallback else "off",
        }

    @staticmethod
    def from_variables() -> BackendSettings:
        def chosen(name: str) -> str | None:
            value = os.environ.get(f"CONVOLT_GGML_{name}")
            return None if value in ("", "auto") else value

        precision, fallback = chosen("PRECISION"), chosen("FALLBACK")
        if fallback not in (None, "on", "off"):
            raise UsageError(f'CONVOLT_GGML_FALLBACK is "on" or "off", not {fallback!r}')
        return BackendSettings(
            chosen("DEVICE") or "auto",
            precision and precision_named(precision),
            memory_limit(chosen("MAX_MEMORY")),
            fallback != "off",
        )
