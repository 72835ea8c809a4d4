"""Lists the forms in which the results of cases can be printed."""

from convolt.harness.ggml_cases.reports.base import Report
from convolt.harness.ggml_cases.reports.console import ConsoleReport
from convolt.harness.ggml_cases.reports.matrix import MatrixReport
from convolt.harness.ggml_cases.reports.records import CsvReport, JsonReport, SqlReport

REPORTS: dict[str, type[Report]] = {
    "console": ConsoleReport,
    "csv": CsvReport,
    "sql": SqlReport,
    "json": JsonReport,
    "matrix": MatrixReport,
}
