"""Reports, made from a result's JSON alone, so that they can be made again."""

from .compare import compare_report
from .page import RESULT_FORMAT, Report, Section
from .sweep import sweep_report
from .tables import Table

__all__ = ["RESULT_FORMAT", "Report", "Section", "Table", "compare_report", "sweep_report"]
