"""Prints the Markdown table of types against ops for `support --matrix`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from convolt.formats.dtypes import ALL, DType
from convolt.harness.ggml_cases.reports.base import CaseResults, Report
from convolt.harness.reporting import markdown_table


class MatrixReport(Report):
    def closing(self, outcomes: CaseResults) -> Iterator[str]:
        answers: dict[tuple[str, DType], set[bool]] = defaultdict(set)
        for case, result in outcomes:
            for cell in case.matrix_cells:
                answers[cell].add(result.status == "ok")
        columns = list(dict.fromkeys(column for column, _ in answers))
        rows = [[dtype.name, *(_word(answers[column, dtype]) for column in columns)] for dtype in ALL]
        yield from markdown_table(["Type", *columns], (row for row in rows if any(row[1:])))


def _word(answers: set[bool]) -> str:
    return "some" if len(answers) > 1 else "yes" if True in answers else "no" if answers else ""
