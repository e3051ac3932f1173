# FORWARD: for the tests that still import this name.
from weightship.reports.runs import run_as_markdown as release_report

__all__ = ["release_report"]
