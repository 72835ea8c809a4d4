"""Holds what was found for a network: its errors, times and counts, and those of its peers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from convolt.backends.base import Precision
from convolt.harness.reporting import Status
from convolt.harness.timing import Timing
from convolt.runtime.inspection.profile import Profile

ERROR_LIMITS: dict[Precision, float] = {"f32": 1e-4, "f16": 1e-2}  # relative L2, against PyTorch at f32
PEER_ERROR_LIMIT = 0.03  # shows only that a peer solved the same problem


class Times(NamedTuple):
    resident: Timing  # from an input on the device to a result there
    numpy: Timing  # from a NumPy array to a NumPy array


class Counts(NamedTuple):
    """What one run of a network takes: pipelines, launches, arithmetic and memory."""

    pipelines: int | None  # None on the CPU
    launches: int
    flops: int
    peak_memory_bytes: int


@dataclass(frozen=True)
class PeerResult:
    status: Status
    reason: str = ""
    precision: Precision | None = None
    layout: str | None = None
    error: float | None = None
    times: Times | None = None
    peak_memory_bytes: int | None = None


@dataclass
class NetworkResult:
    """All that is known of one network. It is filled in bit by bit, so a late failure loses nothing."""

    network: str
    size: str = ""
    status: Status = "ok"
    reason: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    errors: dict[Precision, float] = field(default_factory=dict)
    times: Times | None = None
    first_result_seconds: float | None = None
    counts: Counts | None = None
    peers: dict[str, PeerResult] = field(default_factory=dict)
    profile: Profile | None = None

    def fail(self, status: Status, reason: str) -> None:
        """Records a failure. The result keeps every reason, and the gravest status."""
        self.status = max(self.status, status, key=("ok", "unsupported", "fail", "crashed").index)
        self.reason = "; ".join(filter(None, (self.reason, reason)))

    def accepts(self, precision: Precision, error: float) -> bool:
        self.errors[precision], limit = error, ERROR_LIMITS[precision]
        if not error < limit:
            self.fail("fail", f"at {precision} the error is {error:.2g}, over the limit of {limit:g}")
        return error < limit
