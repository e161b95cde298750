"""Reports, made from a result's JSON alone, so that they can be made again."""

from .page import RESULT_FORMAT, Chapter, Report, from_stored
from .tables import Table

__all__ = ["RESULT_FORMAT", "Chapter", "Report", "Table", "from_stored"]
