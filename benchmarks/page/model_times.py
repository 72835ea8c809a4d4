"""Writes each network's time beside eager PyTorch's, wherever a page has `<!-- NAME -->...<!-- end -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from stored import Stored

from page import figures

MARKED = re.compile(r"<!-- ([\w.-]+) -->[^<\n]*<!-- end -->")


def rewritten(page: str, results: Mapping[str, Stored]) -> str:
    sections = (results.get(f"{name}-gpu") for name in ("networks", "other-networks"))
    times = {
        row["case"]: " / ".join(figures.time_text(us / 1e3) for us in (row["time_us"], eager))
        for section in filter(None, sections)
        for row in section["rows"]
        if (eager := row.get("peers", {}).get("torch_eager"))
    }
    return MARKED.sub(lambda mark: f"<!-- {mark[1]} -->{times.get(mark[1], 'not run')}<!-- end -->", page)
