"""`+experiment=diagnose recording=FOLDER`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ddtree.analysis.acceptance import AcceptCurve, accept_length_draws, reach_counts
from ddtree.analysis.api import Findings, diagnose, load_recording
from ddtree.analysis.plan import own_chain, plan
from ddtree.analysis.points import estimate_points, sample
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.speeds import PointResult, Setting
from ddtree.analysis.sweep.result import ESTIMATE, SweepResult, TreeCurve, compared
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import open_run
from ddtree.files import write_stored
from ddtree.recordings import Recording
from ddtree.recordings.served import AS_SERVED, LoggedRequest, ServedRecording
from ddtree.recordings.served.format import Server

from .report import DIAGNOSIS_FILE, DiagnosisResult, Traffic, diagnosis_report
from .settings import DiagnoseSettings


def run(settings: DiagnoseSettings, folder: Path) -> None:
    if settings.recording is None:
        raise DDTreeError('set recording=FOLDER, where a server with "record" in speculator_options wrote')
    source = Path(settings.recording).expanduser()
    recording = load_recording(source, settings.drafter.block_size)
    open_run(folder, settings)
    if isinstance(recording, ServedRecording):
        result = _diagnose_server(settings, recording)
    else:
        result = _diagnose_sweep(settings, recording, SweepResult.read(source))
    write_stored(folder / DIAGNOSIS_FILE, result, RESULT_FORMAT)
    if settings.diagnose.report:
        diagnosis_report(result).write(folder)
    print(f"\n{diagnosis_report(result, whole=False).text()}\n\nResults are in {folder}")


def _diagnose_sweep(settings: DiagnoseSettings, recording: Recording, swept: SweepResult) -> DiagnosisResult:
    """A sweep has its points and costs already. Another tree is judged by exact replay."""
    if settings.sweep.served_chain:
        raise DDTreeError(
            "a sweep is priced as it runs; give sweep.served_chain to it, which reuses its recording"
        )
    result = DiagnosisResult(**vars(swept))
    if settings.tree.name == AS_SERVED:
        if recording.facts != swept.drafter:
            raise DDTreeError("to judge a sweep at another block size, name a tree too, as in tree=ddtree")
        return result
    if settings.tree_spec.is_adaptive and settings.drafter.head is None:
        raise DDTreeError("a sweep keeps no copy of its head; set drafter.head to that file, or to unfitted")
    setting, findings = _judge_named_tree(settings, recording, _head(settings.drafter.head))
    result = replace(result, drafter=recording.facts, diagnosed=setting, example=None)
    return replace(result, diagnosis=findings.diagnosis, verdict=findings.verdict)


def _diagnose_server(settings: DiagnoseSettings, recording: ServedRecording) -> DiagnosisResult:
    server = recording.server
    head = _head(settings.drafter.head or recording.head, server.vocab_size)
    is_head_judged = "adaptive" in (settings.tree.name, *settings.diagnose.trees)
    unseen = _unseen(recording, head) if is_head_judged else recording
    judged = unseen if settings.tree.name == "adaptive" else recording
    kinds = {"request": [_kind(request) for request in judged.requests]}
    if settings.tree.name == AS_SERVED:
        diagnosed = Setting(
            server.tree, server.budget, server.width, server.drafter.block_size, server.budget
        )
        findings = diagnose(recording, AS_SERVED, split_by=kinds)
    else:
        diagnosed, findings = _judge_named_tree(settings, judged, head, split_by=kinds)

    served_chain = own_chain(server, settings.sweep.served_chain)
    sampled = sample(unseen, settings.diagnose.estimate_tokens)
    points = estimate_points(sampled, settings.diagnose.trees, head, served_chain, settings.diagnose.budgets)
    results = [
        PointResult.of(setting, reach_counts(histograms).sum(0), accept_length_draws(histograms))
        for setting, histograms in points.items()
    ]
    estimated = list(points)
    drawn = [estimated[index] for index in compared(estimated, diagnosed)]
    rounds = recording.rounds()
    traffic = Traffic(
        trees=list(dict.fromkeys(map(_served_tree, recording.servers))),
        tokens=int(rounds["emitted"].sum()),
        rounds=len(rounds["emitted"]),
        mean_nodes=float(rounds["nodes"].mean()),
        median_load=int(np.median(rounds["load"])),
        peak_load=int(rounds["load"].max()),
        estimated_requests=len(sampled),
        estimated_tokens=results[0].tokens,
        head="no fitted head" if head is None else settings.drafter.head or "the server's head",
    )
    return DiagnosisResult(
        title=f"{Path(server.target).name} with {Path(server.drafter.path).name}",
        prompts=len(recording),
        median_length=int(np.median([request.length for request in recording.requests])),
        method=ESTIMATE,
        drafter=recording.facts,
        markers=recording.markers,
        diagnosed=diagnosed,
        points=results,
        curves=[TreeCurve(**vars(setting), acceptance=AcceptCurve.of(points[setting])) for setting in drawn],
        diagnosis=findings.diagnosis,
        verdict=findings.verdict,
        device=server.device,
        costs=[],
        recommendations=[],
        plan=plan(
            recording,
            points,
            settings.drafter.head or server.head,
            served_chain,
            settings.diagnose.concurrency,
        ),
        as_served=not findings.is_estimate,
        traffic=traffic,
    )


def _head(file: str | Path | None, vocab_size: int | None = None) -> AdaptiveHead | None:
    return None if file in (None, "unfitted") else AdaptiveHead.load(Path(str(file)).expanduser(), vocab_size)


def _unseen(recording: ServedRecording, head: AdaptiveHead | None) -> ServedRecording:
    """The requests that trees are estimated on, all alike so that their gains are paired."""
    unseen = recording.unseen_by(head)
    if not unseen:
        raise DDTreeError(
            "the head was fitted on every conversation of this recording; record more, or set "
            "drafter.head=unfitted"
        )
    if len(unseen) < len(recording):
        print(
            f"Estimates rest on the {len(unseen):,} of {len(recording):,} requests that the head hasn't seen."
        )
    return unseen


def _judge_named_tree(
    settings: DiagnoseSettings,
    recording: Recording | ServedRecording,
    head: AdaptiveHead | None,
    **options: Any,
) -> tuple[Setting, Findings]:
    spec = settings.tree_spec
    facts = recording.facts
    nodes = spec.builder(facts.depth).budget
    setting = Setting(spec.name, spec.budget, settings.tree.width, facts.block_size, nodes)
    head = head if spec.is_adaptive else None
    return setting, diagnose(recording, spec, head=head, **options)


def _kind(request: LoggedRequest) -> str:
    if request.opening.has_grammar:
        return "with a grammar"
    return "sampled" if request.opening.temperature else "greedy"


def _served_tree(server: Server) -> str:
    nodes = f"{server.budget} nodes" if server.size == "fixed" else f"up to {server.budget} nodes"
    return f"{server.tree} with {nodes}" + (f" and the head {server.head}" if server.head else "")
