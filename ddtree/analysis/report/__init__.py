"""Reports, made from a result's JSON alone, so that they can be made again."""

from .page import RESULT_FORMAT, Report, Section, from_stored
from .tables import Table

__all__ = ["RESULT_FORMAT", "Report", "Section", "Table", "from_stored"]
