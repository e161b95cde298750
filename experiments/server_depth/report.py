"""The result of `+experiment=server_depth`, and its report."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ddtree.analysis.acceptance import AcceptCurve
from ddtree.analysis.diagnosis import Verdict
from ddtree.analysis.forecast import Forecast
from ddtree.analysis.report import Chapter, Report, Table, from_stored
from ddtree.analysis.report.conclusion import answer_first, verdict_chapter
from ddtree.analysis.report.depth import depth_table, plot_depth

from .metrics import Counters

SERVER_FILE = "server.json"
TITLE = "From a server's counters"


@dataclass(frozen=True)
class ServedModel:
    rounds: int
    accept_length: float
    survival: list[float]

    @classmethod
    def of(cls, counters: Counters, reached: list[int]) -> "ServedModel":
        """One empty depth is kept, and no more."""
        survival = counters.survival(reached[: sum(map(bool, reached)) + 1])
        return cls(counters.rounds, 1 + sum(survival), survival)

    @property
    def acceptance(self) -> AcceptCurve:
        return AcceptCurve.pooled(self.rounds, self.survival)


@dataclass(frozen=True)
class Proof:
    """What ddtree's own series say of a server."""

    served: list[dict[str, str]]  # the tree, budget, head and kernels
    chain: ServedModel  # the drafter's, in the same rounds
    accept_gain: float
    steps: dict[int, int]  # by size
    fallbacks: dict[str, int]  # by cause
    # The estimated speed over vLLM's best chain, in the steps that drafted. None if that can't be priced.
    speed: float | None = None
    requests: int | None = None  # of such a step, on average
    costs: str | None = None


@dataclass(frozen=True)
class ServerResult:
    """Everything is by the model's name. Earlier releases stored less."""

    arms: dict[str, ServedModel]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    trees: list[str] = field(default_factory=list)  # the models that are taken to draft trees
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    proofs: dict[str, Proof] = field(default_factory=dict)


def swap_advice(forecast: Forecast) -> str:
    """Whether to serve trees, with the gain and the loads at which it pays."""
    if not forecast.paying:
        return "Keep the chain: no tree is forecast to be clearly faster at any load."
    first = forecast.paying[0]
    length = forecast.accept_gain[str(first.nodes)].times(forecast.accept_length)
    return (
        'Serve a block drafter with "method": "ddtree", and drop num_speculative_tokens. With '
        f"{first.requests} at once, that is forecast to take the accept length from "
        f"{forecast.accept_length:.2f} to {length}, and to be {first} times as fast as vLLM's best chain. "
        f"It pays with {', '.join(str(row.requests) for row in forecast.paying)} at once."
    )


def server_summary(result: ServerResult) -> Report:
    """What a terminal shows."""
    chapters: list[Chapter] = []
    for index, (model, verdict) in enumerate(result.verdicts.items()):
        suffix = f"_{index + 1}" if index else ""
        about = f"For {model}, from {result.arms[model].rounds} rounds."
        if model in result.proofs:
            about += " It judges the drafter's chain in those rounds."
        elif model not in result.trees:
            about += " They are taken for a chain's; if the server drafts trees, set server.tree=true."
        chapters.append(verdict_chapter(verdict, [about]))
        if model in result.proofs:
            chapters.append(_proof_chapter(result.arms[model], result.proofs[model], suffix))
        if model in result.forecasts:
            chapters += _forecast_chapters(result.forecasts[model], suffix)
    return Report(TITLE, chapters)


def server_report(result: ServerResult) -> Report:
    curves = {}
    for model, arm in result.arms.items():
        of_model = f", {model}" if len(result.arms) > 1 else ""
        if proof := result.proofs.get(model):
            curves[f"chain{of_model}"] = proof.chain.acceptance
        curves[("ddtree" if model in result.trees else "chain") + of_model] = arm.acceptance
    cliff = next((verdict.depth for verdict in result.verdicts.values() if verdict.depth), None)
    figure = plot_depth(curves, cliff=cliff, title=", ".join(result.arms))
    gains = [swap_advice(forecast) for forecast in result.forecasts.values()]
    gains += [_measured(result.arms[model], proof) for model, proof in result.proofs.items()]
    text = ["Counters don't say why a round stopped; +experiment=sweep on the same pair does."]
    depths = Chapter("acceptance_vs_depth", "Acceptance versus depth", text, table=depth_table(curves))
    summary = server_summary(result).chapters or [Chapter("verdict", "No verdict", text)]
    return answer_first(TITLE, summary, gains, figure, [depths])


def _forecast_chapters(forecast: Forecast, suffix: str) -> Iterator[Chapter]:
    text = [
        f"This is no measurement: it replays stand-in drafters that are fitted to the curve. Trees are the "
        f"DDTree paper's, no deeper than the chain's {forecast.depth} tokens. A range's low end is for "
        "a drafter that continues only its first choice. ddtree serves block drafters, not MTP or EAGLE."
    ]
    gains = [
        {"budget": budget, "accept length": gain.times(forecast.accept_length), "over the chain's": gain}
        for budget, gain in forecast.accept_gain.items()
    ]
    yield Chapter(f"accept_gain{suffix}", "Forecast: a tree's accept length", text, table=Table(gains))
    text = [
        f"Over vLLM's best chain, without prefill. Priced with {forecast.costs}; server.costs takes your "
        "own. Sizes, loads and contexts that were not timed are estimated."
    ]
    speeds: dict[int, dict[str, object]] = {}
    for row in forecast.speed:
        speeds.setdefault(row.requests, {"requests": row.requests, "nodes": row.nodes})[
            f"context {row.context}"
        ] = row
    yield Chapter(f"speed{suffix}", "Forecast: its speed", text, table=Table(list(speeds.values())))


def _proof_chapter(arm: ServedModel, proof: Proof, suffix: str) -> Chapter:
    text = [
        "Served: " + ", ".join(f"{name} {value}" for name, value in each.items()) + "."
        for each in proof.served
    ]
    text.append(_measured(arm, proof))
    if proof.speed:
        text.append(
            f"Estimated: the steps that drafted, with a mean load of {proof.requests}, were "
            f"{proof.speed:.2f} times as fast as vLLM's best chain, on short contexts. Each size's load is "
            f"inferred. Priced with {proof.costs}, as if the tree were ddtree; server.costs takes your own."
        )
    else:
        text.append("No speed is estimated: rounds are too few, or the load is past those of the costs.")
    causes = ", ".join(f"{count} for {cause}" for cause, count in proof.fallbacks.items())
    text.append(f"Fall-backs: {causes or 'none'}.")
    steps = [{"nodes": size or "plain", "steps": count} for size, count in sorted(proof.steps.items())]
    return Chapter(f"steps{suffix}", "Is it helping?", text, table=Table(steps) if steps else None)


def _measured(arm: ServedModel, proof: Proof) -> str:
    return (
        f"Measured: the trees' accept length is {arm.accept_length:.2f}. In the same rounds the drafter's "
        f"whole chain would have had {proof.chain.accept_length:.2f}, so the gain is {proof.accept_gain:.2f}."
    )


REPORTS = {SERVER_FILE: from_stored(ServerResult, server_report)}
