"""The reports of a sweep, and of the two studies that check one against live decoding."""

from dataclasses import dataclass

from ddtree.analysis.report import Report, Section, Table, from_stored
from ddtree.analysis.report.sweep import sweep_report
from ddtree.analysis.speeds import Prediction
from ddtree.analysis.statistics import Estimate
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult

BENCHMARK_FILE = "replay_benchmark.json"
CHECK_FILE = "recommendation_check.json"


@dataclass(frozen=True)
class PeakMemory:
    prompts: int
    peak_mib: int


@dataclass(frozen=True)
class BenchmarkResult:
    title: str
    device: str
    points: int
    prompts: int
    tokens: int
    repeats: int
    live_points: int
    live_points_with_equal_rounds: int
    replay_seconds: Estimate
    estimated_live_seconds: Estimate
    estimated_ratio: Estimate
    memory: list[PeakMemory]


@dataclass(frozen=True)
class Checked(Prediction):
    measured: Estimate  # tokens per second


@dataclass(frozen=True)
class CheckResult:
    title: str
    device: str
    concurrency: int
    prompts: int
    repeats: int
    settings: list[Checked]  # the recommended one first
    share_of_best: float


def benchmark_report(result: BenchmarkResult) -> Report:
    text = [
        f"{result.points} points on {result.prompts} prompts ({result.tokens} tokens); {result.device}. "
        f"Medians of {result.repeats} interleaved repeats, with their range.",
        f"The live time is estimated from {result.live_points} points, of which "
        f"{result.live_points_with_equal_rounds} ran as many rounds as in replay. "
        "Neither time includes loading the models.",
    ]
    rows = [
        {"quantity": "seconds to record, replay and diagnose", "value": result.replay_seconds},
        {"quantity": "seconds live, estimated", "value": result.estimated_live_seconds},
        {"quantity": "times faster, estimated", "value": result.estimated_ratio},
    ]
    memory = [{"prompts": row.prompts, "peak resident MiB": row.peak_mib} for row in result.memory]
    sections = [
        Section("replay_speed", "Replay against live decoding", text, table=Table(rows)),
        Section("replay_memory", "Memory, models included", table=Table(memory)),
    ]
    return Report(result.title, sections)


def check_report(result: CheckResult) -> Report:
    text = [
        f"The recommended setting runs at {result.share_of_best:.0%} of the fastest one that was tried.",
        f"{result.prompts} prompts, {result.concurrency} at once; {result.device}. Measured speeds include "
        f"prefill, and are medians of {result.repeats} interleaved runs, with their range.",
    ]
    rows = [
        {
            "setting": row.label + " (recommended)" * (place == 0),
            "predicted tokens/s": row.tokens_per_s,
            "measured tokens/s": row.measured,
        }
        for place, row in enumerate(result.settings)
    ]
    section = Section("recommendation_check", "The recommendation, live", text, table=Table(rows))
    return Report(result.title, [section])


REPORTS = {
    SWEEP_FILE: from_stored(SweepResult, sweep_report),
    BENCHMARK_FILE: from_stored(BenchmarkResult, benchmark_report),
    CHECK_FILE: from_stored(CheckResult, check_report),
}
