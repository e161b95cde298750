"""`+experiment=diagnose recording=FOLDER`: a sweep's report from a recording, with no model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from ddtree.analysis.api import diagnose, head_for, load_recording
from ddtree.analysis.estimate import estimate_points, sample
from ddtree.analysis.plan import Planner
from ddtree.analysis.points import Point, Setting
from ddtree.analysis.report.sweep import sweep_report, sweep_summary
from ddtree.analysis.sweep.folder import SweepRecording, read_sweep
from ddtree.analysis.sweep.result import DIAGNOSIS_FILE, ESTIMATE, SweepResult, Traffic
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import ServedChain, Settings, Size, TreeSettings
from ddtree.experiments.harness.store import open_run
from ddtree.recordings.served import AS_SERVED, LoggedRequest, ServedRecording
from ddtree.recordings.served.format import Server


class JudgedTree(TreeSettings):
    @model_validator(mode="after")
    def _check(self) -> "JudgedTree":
        if self.name != AS_SERVED:
            TreeSpec(self.name, self.budget, self.width, options=self.options).factory()
        elif (self.budget, self.width, self.options) != (None, None, {}):
            raise ValueError(
                "the rounds that were served have their own sizes; name a tree too, as in tree=ddtree"
            )
        if self.budget == 0:
            raise ValueError("tree.budget is the budget that is diagnosed, so it can't be 0")
        return self


class DiagnoseSection(Section):
    trees: OneOrMore[str] = Field(min_length=1)
    budgets: Annotated[OneOrMore[Size], Field(min_length=1)] | None = None
    concurrency: OneOrMore[Count] | None = None
    estimate_tokens: Count | None
    report: bool

    @model_validator(mode="after")
    def _check(self) -> "DiagnoseSection":
        for name in self.trees:
            TreeSpec(name).factory()
        return self


class DiagnoseSettings(Settings):
    tree: JudgedTree
    recording: str | None = None
    sweep: ServedChain = ServedChain()
    diagnose: DiagnoseSection

    @property
    def judged_head(self) -> str | None:
        return self.drafter.head if self.tree.name == "adaptive" else None


def run(settings: DiagnoseSettings, folder: Path) -> None:
    if settings.recording is None:
        raise DDTreeError('set recording=FOLDER, where a server with "record" in speculator_options wrote')
    source = Path(settings.recording).expanduser()
    recording = load_recording(source, settings.drafter.block_size)
    open_run(folder, settings)
    if isinstance(recording, ServedRecording):
        result = _diagnose_server(settings, recording)
    else:
        result = _diagnose_sweep(settings, recording, source)
    result.write(folder / DIAGNOSIS_FILE)
    if settings.diagnose.report:
        sweep_report(result).write(folder)
    print(f"\n{sweep_summary(result).text()}\n\nResults are in {folder}")


def _diagnose_sweep(settings: DiagnoseSettings, recording: SweepRecording, source: Path) -> SweepResult:
    """A sweep has its points and costs already. Another tree is judged by exact replay."""
    if settings.sweep.served_chain:
        raise DDTreeError(
            "a sweep is priced as it runs; give sweep.served_chain to it, which reuses its recording"
        )
    result, _, points = read_sweep(source)
    if settings.tree.name == AS_SERVED:
        if recording.facts != result.drafter:
            raise DDTreeError("to judge a sweep at another block size, name a tree too, as in tree=ddtree")
        return result
    findings = diagnose(recording, settings.tree_spec, head=settings.judged_head)
    setting = Point.of(settings.tree_spec, recording.facts).setting
    result = replace(result, drafter=recording.facts, diagnosed=setting, example=None)
    result = replace(result, diagnosis=findings.diagnosis, verdict=findings.verdict)
    sources = [files.source for files in recording.requests]
    return result.counted(points, findings.acceptance.histograms, sources)


def _diagnose_server(settings: DiagnoseSettings, recording: ServedRecording) -> SweepResult:
    server, facts = recording.server, recording.facts
    wanted = settings.diagnose
    planner = Planner(recording, list(map(settings.spec_of, wanted.trees)), settings.sweep.served_chain)
    head = head_for(recording, settings.drafter.head)
    unseen = _unseen(recording, head) if "adaptive" in (settings.tree.name, *wanted.trees) else recording
    judged = unseen if settings.tree.name == "adaptive" else recording
    kinds = {"request": [_kind(request) for request in judged.requests]}
    if settings.tree.name == AS_SERVED:
        diagnosed = Setting(server.tree, server.budget, server.width, facts.block_size, server.budget)
        findings = diagnose(recording, AS_SERVED, split_by=kinds)
    else:
        diagnosed = Point.of(settings.tree_spec, facts).setting
        findings = diagnose(judged, settings.tree_spec, head=settings.judged_head, split_by=kinds)

    sampled = sample(unseen, wanted.estimate_tokens)
    points = estimate_points(sampled, planner.specs(wanted.budgets), head)
    rounds = recording.rounds()
    traffic = Traffic(
        trees=list(dict.fromkeys(map(_served_tree, recording.servers))),
        tokens=int(rounds["emitted"].sum()),
        rounds=len(rounds["emitted"]),
        mean_nodes=float(rounds["nodes"].mean()),
        median_load=int(np.median(rounds["load"])),
        peak_load=int(rounds["load"].max()),
        estimated_requests=len(sampled),
        estimated_tokens=int(sampled.rounds()["emitted"].sum()),
        head="no fitted head" if head is None else settings.drafter.head or "the server's head",
    )
    return SweepResult(
        title=f"{Path(server.target).name} with {Path(server.drafter.path).name}",
        prompts=len(recording),
        median_length=int(np.median([request.length for request in recording.requests])),
        method=ESTIMATE,
        drafter=facts,
        markers=recording.markers,
        diagnosed=diagnosed,
        diagnosis=findings.diagnosis,
        verdict=findings.verdict,
        device=server.device,
        as_served=not findings.is_estimate,
        traffic=traffic,
        plan=planner.plan(sampled, points, settings.drafter.head or server.head, wanted.concurrency),
    ).counted(points, findings.acceptance.histograms)


def _unseen(recording: ServedRecording, head: AdaptiveHead | None) -> ServedRecording:
    """The requests that trees are estimated on, all alike so that their gains are paired."""
    unseen = recording.unseen_by(head)
    if not unseen:
        raise DDTreeError(
            "the head was fitted on every conversation of this recording; record more, or set "
            "drafter.head=unfitted"
        )
    if len(unseen) < len(recording):
        counts = f"{len(unseen):,} of {len(recording):,}"
        print(f"Estimates rest on the {counts} requests that the head hasn't seen.")
    return unseen


def _kind(request: LoggedRequest) -> str:
    if request.opening.has_grammar:
        return "with a grammar"
    return "sampled" if request.opening.temperature else "greedy"


def _served_tree(server: Server) -> str:
    nodes = f"{server.budget} nodes" if server.size == "fixed" else f"up to {server.budget} nodes"
    return f"{server.tree} with {nodes}" + (f" and the head {server.head}" if server.head else "")
