"""The kernels that `convolt tune` measured to be the quickest, for each device and driver.

docs/tuning.md describes the file.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from convolt.backends.base import DeviceInfo
from convolt.errors import FileError
from convolt.notices import notices

FORMAT = 1
VARIABLE = "CONVOLT_TUNING"


def tuning_path() -> Path | None:
    """Returns the tuning file's path, or None if tuning is switched off."""
    named = os.environ.get(VARIABLE, "")
    if named.lower() == "off":
        return None
    return Path(named) if named else platformdirs.user_data_path("convolt") / "tuning.json"


def winners_for(info: DeviceInfo) -> dict[str, str]:
    """A file that cannot be used only costs speed."""
    path = tuning_path()
    try:
        entries = read_tuning(path)["devices"].get(_section(info), {}) if path else {}
    except FileError as error:
        notices.warning("convolt: running untuned: %s", error)
        return {}
    return {key: entry["kernel"] for key, entry in entries.items()}


def read_tuning(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise FileError(f"{path} has format {content['format']!r:.20}; this convolt reads {FORMAT}")
        if all(
            isinstance(entry["kernel"], str) for own in content["devices"].values() for entry in own.values()
        ):
            return content
    except FileNotFoundError:
        return {"format": FORMAT, "devices": {}}
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise FileError(f"{path} is damaged or is no tuning file; delete it to start afresh")


def with_entries(path: Path, info: DeviceInfo, entries: Mapping[str, Any]) -> bytes:
    """The file's content with these entries added, and all else kept."""
    content = read_tuning(path)
    content["devices"].setdefault(_section(info), {}).update(entries)
    return json.dumps(content, indent=1, sort_keys=True).encode() + b"\n"


def _section(info: DeviceInfo) -> str:
    return f"{info.description}, {info.driver}"
