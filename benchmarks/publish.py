"""Rewrites the manual's figures from the stored results: the targets, the chart, and every table of times."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import stored
from page import chart, model_times, tables, targets

from convolt.errors import Error

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
TABLES = PAGE.with_name("performance-tables.md")
MODELS = PAGE.with_name("models.md")

_MARKED = re.compile(r"^<!-- results: ([\w-]+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def with_targets(page: str, results: Mapping[str, stored.Stored]) -> str:
    return _filled(page, {"targets": targets.targets(results)})


def with_tables(page: str, results: Mapping[str, stored.Stored]) -> str:
    if unknown := results.keys() - tables.SECTIONS:
        raise Error(f"there is no table for the results of {', '.join(sorted(unknown))}")
    return _filled(page, {name: tables.section(name, results.get(name)) for name in tables.SECTIONS})


PAGES = {PAGE: with_targets, TABLES: with_tables, MODELS: model_times.rewritten}


def _filled(page: str, parts: Mapping[str, str]) -> str:
    """Puts each part between the page's marks of that name."""
    if unmatched := parts.keys() ^ set(_MARKED.findall(page)):
        raise Error(f"the page's marks and the sections differ in {', '.join(sorted(unmatched))}")
    return _MARKED.sub(lambda mark: f"<!-- results: {mark[1]} -->\n\n{parts[mark[1]]}\n\n<!-- end -->", page)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        results = stored.read_all()
        pages = {path: rewrite(path.read_text("utf-8"), results) for path, rewrite in PAGES.items()}
    except Error as error:
        print(f"publish: {error}", file=sys.stderr)
        return 1
    chart.draw(results, CHART)
    for path, page in pages.items():
        path.write_text(page, "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
