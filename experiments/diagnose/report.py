"""A diagnosis of a server's recording: a sweep's report, with what was measured and what is estimated."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddtree.analysis.plan import Plan
from ddtree.analysis.report import Chapter, Report, from_stored
from ddtree.analysis.report.conclusion import plan_section
from ddtree.analysis.report.sweep import conclusion, sweep_report
from ddtree.analysis.sweep.result import SweepResult

DIAGNOSIS_FILE = "diagnosis.json"


@dataclass(frozen=True)
class Traffic:
    """What the server did."""

    trees: list[str]  # one for each different way in which it was started
    tokens: int
    rounds: int
    mean_nodes: float
    median_load: int
    peak_load: int
    estimated_requests: int  # the sample that the points rest on
    estimated_tokens: int
    head: str  # which one the adaptive tree's estimates use


@dataclass(frozen=True, kw_only=True)
class DiagnosisResult(SweepResult):
    as_served: bool = False  # whether the diagnosed rounds are those that a server ran
    traffic: Traffic | None = None  # None for a sweep's recording
    plan: Plan | None = None  # A server's has this in place of `recommendations`.

    @property
    def diagnosed_label(self) -> str:
        if self.traffic is None:
            return self.diagnosed.label
        if not self.as_served:
            return f"{self.diagnosed.label} (estimate)"
        return f"{self.diagnosed.tree} as served" if len(self.traffic.trees) == 1 else "the trees as served"


def diagnosis_report(result: DiagnosisResult, whole: bool = True) -> Report:
    """Without `whole`, only what a terminal shows."""
    rest = sweep_report(result) if whole else conclusion(result)
    if result.traffic is None:
        return rest
    about = Chapter("recording", "The recording", list(_about(result.traffic, result.prompts)))
    verdict, *others = rest.sections
    advice = [plan_section(result.plan)] if result.plan else []
    return Report(result.title, [about, verdict, *advice, *others])


def _about(traffic: Traffic, requests: int) -> Iterator[str]:
    yield (
        f"Measured: {requests:,} requests got {traffic.tokens:,} tokens in {traffic.rounds:,} rounds, "
        f"{traffic.tokens / traffic.rounds:.2f} a round, from {' and from '.join(traffic.trees)}. A round "
        f"verified {traffic.mean_nodes:.1f} nodes on average. The median step had {traffic.median_load} "
        f"requests, and the fullest {traffic.peak_load}."
    )
    if len(traffic.trees) > 1:
        yield "Those are pooled here. To see one, give its folder inside the recording."
    yield (
        "Estimated: every other tree and budget, since a server has candidates only where its rounds began. "
        f"The estimates rest on {traffic.estimated_requests:,} requests with {traffic.estimated_tokens:,} "
        f"tokens, and the adaptive tree's use {traffic.head}. Their intervals leave out the estimator's own "
        "error, which is a few percent."
    )


REPORTS = {DIAGNOSIS_FILE: from_stored(DiagnosisResult, diagnosis_report)}
