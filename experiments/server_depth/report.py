"""The result of `+experiment=server_depth`, and its report."""

from dataclasses import dataclass, field

from ddtree.analysis.acceptance import Acceptance
from ddtree.analysis.diagnosis import Verdict
from ddtree.analysis.report import Report, Section, Table, from_stored
from ddtree.analysis.report.conclusion import verdict_section
from ddtree.analysis.report.depth import Curve, acceptance_vs_depth

SERVER_FILE = "server.json"
TITLE = "From a vLLM server's metrics"


@dataclass(frozen=True)
class ServedModel:
    rounds: int
    accept_length: float
    survival: list[float]


@dataclass(frozen=True)
class ServerResult:
    arms: dict[str, ServedModel]  # by the model's name
    # Version 0.1.0 stored neither of these.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    trees: list[str] = field(default_factory=list)  # the models that are taken to draft trees


def server_report(result: ServerResult) -> Report:
    sections = [
        verdict_section(verdict, [f"For {model}, from {result.arms[model].rounds} rounds."])
        for model, verdict in result.verdicts.items()
    ]
    curves = [
        Curve(
            model,
            "ddtree" if model in result.trees else "chain",
            Acceptance.pooled(arm.rounds, arm.survival),
            place,
        )
        for place, (model, arm) in enumerate(result.arms.items())
    ]
    rows = [
        {"model": curve.label, "depth": depth, "rounds": round(share * curve.acceptance.rounds)}
        | {"share of all rounds": share, "given the depth before": given}
        for curve in curves
        for depth, (share, given) in enumerate(
            zip(curve.acceptance.survival, curve.acceptance.given, strict=True), 1
        )
    ]
    cliff = next((verdict.depth for verdict in result.verdicts.values() if verdict.depth), None)
    text = ["Counters don't say why a round stopped; +experiment=sweep on the same pair does."]
    figure = acceptance_vs_depth(curves, TITLE, cliff=cliff)
    sections.append(Section("acceptance_vs_depth", "Acceptance versus depth", text, figure, Table(rows)))
    return Report(TITLE, sections)


REPORTS = {SERVER_FILE: from_stored(ServerResult, server_report)}
