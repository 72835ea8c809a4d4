"""Reads and writes the JSON file that holds one section's results on one kind of device.

A figure is a number, or a string where only its rounded print survives. Under one `format`, fields may be
added but never change.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from convolt.errors import FileError

FORMAT = 1
FOLDER = Path(__file__).with_name("results")

Row = dict[str, Any]
Stored = dict[str, Any]


def write(path: Path, result: Stored) -> None:
    """Writes a result with a line for each row, so that a diff shows what changed."""
    head = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in result.items() if key != "rows"]
    rows = ",\n".join(f"    {json.dumps(row)}" for row in result["rows"])
    scratch = path.with_name(f".{path.name}")
    scratch.write_text("\n".join(["{", *head, '  "rows": [', rows, "  ]", "}\n"]), "utf-8")
    scratch.replace(path)


def read_all(folder: Path = FOLDER) -> dict[str, Stored]:
    """Reads all results, by names such as `conv2d-gpu`. It refuses those of trial runs."""
    results = {}
    for path in sorted(folder.glob("*.json")):
        try:
            result = json.loads(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read {path}: {error}") from None
        if not isinstance(result, dict) or result.get("format") != FORMAT:
            raise FileError(f"{path} is no stored result of format {FORMAT}")
        if result.get("small") or result["kind"] == "software":
            raise FileError(f"{path} is from a trial run, at small sizes or on a software driver")
        results[f"{result['section']}-{result['kind']}"] = result
    return results
