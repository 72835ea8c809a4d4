"""Selects the cases that the options `-o`, `-p` and `--cases` ask for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from convolt.errors import UsageError
from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.grammar import CASE, op_named, parse, read_lines
from convolt.harness.ggml_cases.kinds import KINDS, OPS
from convolt.input_limits import LISTED_CASES
from convolt.notices import notices

_ITEM = re.compile(r"(?:[^,(]|\([^)]*\)?)+")  # up to a comma outside parentheses
_STARTED = re.compile(rf"\b(?:{'|'.join(OPS)}) ?\(\s*\w+\s*=", re.IGNORECASE)


def select_cases(wanted: str | None, pattern: str | None, listing: Path | None, timed: bool) -> list[Case]:
    """Returns the cases to run.

    `wanted` holds whole cases, and op names, which pick from the listing or else from the built-in cases.
    """
    items = [item.strip() for item in _ITEM.findall(wanted or "") if item.strip()]
    spelled_out = [parse(item) for item in items if "(" in item]
    ops = set(OPS) if wanted is None else {op_named(item) for item in items if "(" not in item}
    try:
        parameters = re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"-p {pattern!r} is not a regular expression: {error}") from None

    if listing is not None:
        pool = list(_listed(listing, ops, parameters))
    else:
        kinds = [kind for kind in KINDS if kind.op in ops]
        pool = [case for kind in kinds for case in (kind.benchmarks() if timed else kind.sweep())]
    cases = [case for case in dict.fromkeys(spelled_out + pool) if parameters.search(case.parameters)]
    if not cases:
        raise UsageError(f"no case{f' in {listing}' if listing else ''} matches, so nothing was checked")
    return cases


def _listed(path: Path, ops: set[str], parameters: re.Pattern[str]) -> Iterator[Case]:
    foreign: Counter[str] = Counter()
    first_lines: dict[str, int] = {}
    broken, first_broken = 0, 0
    for number, line in enumerate(read_lines(path), 1):
        if "(" in line and _STARTED.search(CASE.sub("", line)):
            broken, first_broken = broken + 1, first_broken or number
        for match in CASE.finditer(line):
            if match[1] not in OPS:
                foreign[match[1][:40]] += 1
            elif match[1] in ops and parameters.search(match[2]):
                first_lines.setdefault(match[0], number)
            LISTED_CASES.check(len(first_lines) + len(foreign), path)
    for text, number in first_lines.items():
        try:
            yield parse(text)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if broken:
        notices.warning(
            "convolt: left out %d cases that are cut or not in the form OP(name=value), the first on line %d",
            broken,
            first_broken,
        )
    if foreign:
        notices.warning(
            "convolt: left out %d cases of other ops: %.2000s", foreign.total(), ", ".join(foreign)
        )
