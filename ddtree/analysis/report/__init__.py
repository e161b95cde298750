"""Reports, made from a result's JSON alone, so that they can be made again."""

from .page import RESULT_FORMAT, Report, Section
from .tables import Table

__all__ = ["RESULT_FORMAT", "Report", "Section", "Table"]
