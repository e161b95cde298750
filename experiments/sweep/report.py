"""The report of a sweep and of a diagnosis, for `paper_figures`."""

from ddtree.analysis.report import from_stored
from ddtree.analysis.report.sweep import sweep_report
from ddtree.analysis.sweep.result import DIAGNOSIS_FILE, SWEEP_FILE, SweepResult

REPORTS = dict.fromkeys([SWEEP_FILE, DIAGNOSIS_FILE], from_stored(SweepResult, sweep_report))
