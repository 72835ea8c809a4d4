"""Turns the errors that Metal reports through PyObjC into ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convolt.errors import DeviceError

Handle = Any  # an Objective-C object, released with its last Python reference


def created(outcome: Sequence[Handle], doing: str) -> Handle:
    """Returns what a method that ends in `error:` made, or raises its error. PyObjC gives both."""
    if outcome[0] is None:
        raise failure(outcome[-1], doing)
    return outcome[0]


def failure(error: Handle, doing: str) -> DeviceError:
    """Makes a `DeviceError` from Metal's error. Of a compiler's long log, it keeps the first error."""
    lines = str(error.localizedDescription()).strip().splitlines() if error is not None else []
    cause = next((line for line in lines if "error:" in line), lines[0] if lines else "no reason given")
    return DeviceError(f"Metal failed to {doing}: {cause.strip()}")
