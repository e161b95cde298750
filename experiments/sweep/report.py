"""The report of a sweep, for `paper_figures`."""

from ddtree.analysis.report import from_stored
from ddtree.analysis.report.sweep import sweep_report
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult

REPORTS = {SWEEP_FILE: from_stored(SweepResult, sweep_report)}
