"""The report of a job: one HTML file that needs nothing else to be viewed."""

from gradwire.report.page import write_report

__all__ = ["write_report"]
