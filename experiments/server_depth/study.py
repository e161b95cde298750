"""From a server's counters: a verdict on its drafter, and what a tree would gain or has gained."""

import csv
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter, model_validator

from ddtree.analysis.diagnosis.verdict import MIN_ROUNDS, judge_counters
from ddtree.analysis.forecast import best_chain_speeds, forecast
from ddtree.analysis.prices import H200, Cost, Prices
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import refuse_other_results
from ddtree.files import write_stored

from .metrics import UNNAMED, Counters, by_model, read_samples
from .report import SERVER_FILE, Proof, ServedModel, ServerResult, server_report, server_summary, swap_advice

LONGEST_CHAIN = 16  # that servers usually draft
MOST_DEPTHS = 64  # A forecast's time and memory grow with the depth.
LOAD_POWER = 1.5  # On an H200, trees go from 64 rows to 4 as the load goes from 1 to 64.
COST_COLUMNS = "concurrency, context, tree, nodes and ms"


class ServerSection(Section):
    metrics: str | None = None
    seconds: float = Field(default=0, ge=0)
    tree: bool | None = None
    survival: list[Annotated[float, Field(ge=0, le=1)]] | None = Field(default=None, min_length=1)
    rounds: Count | None = None
    histogram: list[Annotated[int, Field(ge=0)]] | None = Field(default=None, min_length=2)
    costs: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "ServerSection":
        if sum(source is not None for source in (self.metrics, self.survival, self.histogram)) > 1:
            raise ValueError("give one of server.metrics, server.survival and server.histogram")
        if (self.survival is None) != (self.rounds is None):
            raise ValueError("server.survival and server.rounds go together")
        if self.survival and self.survival != sorted(self.survival, reverse=True):
            raise ValueError(
                "server.survival is the share of all rounds that accept each depth, so it can't rise; "
                "if yours are rates given the depth before, multiply them up"
            )
        if self.seconds and self.metrics is None:
            raise ValueError("server.seconds needs server.metrics")
        return self


class ServerDepthSettings(Settings):
    server: ServerSection = ServerSection()


def run(settings: ServerDepthSettings, folder: Path) -> None:
    refuse_other_results(folder, SERVER_FILE)
    server = settings.server
    prices = H200 if server.costs is None else _read_prices(Path(server.costs).expanduser())
    models = _read_counters(server)
    if not models:
        raise DDTreeError("the server has run no speculative round in that time; send it some requests")
    result = ServerResult(arms={})
    for name, counters in models.items():
        result.arms[name] = ServedModel.of(counters, counters.reached)
        is_tree = _looks_like_trees(counters) if server.tree is None else server.tree
        if is_tree or counters.chain:
            result.trees.append(name)
        if counters.chain:
            result.verdicts[name] = judge_counters(counters.rounds, counters.chain, is_tree=False)
            result.proofs[name] = _proof(counters, result.arms[name].accept_length, prices)
            continue
        drafted = counters.reached[: counters.drafted]
        verdict = judge_counters(counters.rounds, drafted, is_tree)
        if not is_tree and 0 < len(drafted) < sum(map(bool, counters.reached)):
            cut = f"Many drafts were cut short after depth {len(drafted)}, so only the plot goes deeper."
            verdict = replace(verdict, evidence=[*verdict.evidence, cut])
        if not is_tree and verdict.trusts_the_curve:
            result.forecasts[name] = forecast(counters.survival(drafted[:MOST_DEPTHS]), prices)
            verdict = replace(verdict, next_step=f"{swap_advice(result.forecasts[name])} {verdict.next_step}")
        result.verdicts[name] = verdict
    write_stored(folder / SERVER_FILE, result, RESULT_FORMAT)
    server_report(result).write(folder)
    print(f"{server_summary(result).text()}\n\nResults are in {folder}")


def _read_counters(server: ServerSection) -> dict[str, Counters]:
    if server.survival and server.rounds:
        reached = [round(share * server.rounds) for share in server.survival]
        return {UNNAMED: Counters(server.rounds, reached, len(reached))}
    if server.histogram:
        rounds, *reached = np.cumsum(server.histogram[::-1])[::-1].tolist()
        return {UNNAMED: Counters(rounds, reached, len(reached))} if rounds else {}
    if server.metrics is None:
        raise DDTreeError(
            "set server.metrics to the server's log or its address, such as http://127.0.0.1:8000; "
            "or give server.survival and server.rounds"
        )
    samples = read_samples(server.metrics)
    if server.seconds:
        time.sleep(server.seconds)
        earlier = samples
        samples = read_samples(server.metrics)
        samples.subtract(earlier)
    if min(samples.values()) < 0:
        raise DDTreeError("the server's counters went down, so it was restarted; try again")
    return by_model(samples)


def _read_prices(file: Path) -> Prices:
    """From a table in the form of a sweep's tables/cost.csv."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = list(csv.DictReader(lines))
        typed = [
            row | {"block_size": row.get("block_size") or None, "ms": {"value": row["ms"]}} for row in rows
        ]
        costs = TypeAdapter(list[Cost]).validate_python(typed)
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        cause = " ".join(str(error).split()[:16])
        raise DDTreeError(f"server.costs must be a CSV file with {COST_COLUMNS}: {cause}") from error
    prices = Prices.of(costs, f"the steps in {file.name}")
    if prices is None or not all(0 < cost.ms.value < np.inf and cost.concurrency > 0 for cost in costs):
        raise DDTreeError(
            f"{file} needs times above 0 for each of the trees plain (0 nodes), chain and ddtree"
        )
    return prices


def _looks_like_trees(counters: Counters) -> bool:
    """A tree's counters go up to its budget, far past its depth."""
    deepest = sum(map(bool, counters.reached))
    return counters.says_trees or len(counters.reached) > max(LONGEST_CHAIN, 2 * deepest)


def _proof(counters: Counters, accept_length: float, prices: Prices) -> Proof:
    chain = ServedModel.of(counters, counters.chain)
    gain = accept_length / chain.accept_length
    proof = Proof(counters.served, chain, gain, counters.steps, counters.fallbacks)
    drafting = {size: steps for size, steps in counters.steps.items() if size}
    if counters.rounds < MIN_ROUNDS or not drafting:
        return proof
    requests = max(round(counters.rounds / sum(drafting.values())), 1)
    if not prices.chains.covers(1, requests):
        return proof
    loads = _loads(drafting, counters.rounds)
    survival = counters.survival(counters.chain[:MOST_DEPTHS])
    chain_speeds = best_chain_speeds(survival, prices, list(loads.values()))
    # By size: the tokens that the best chain would have given a request in the time of one such step.
    to_beat = [prices.trees.at(size, load) * chain_speeds[load] for size, load in loads.items()]
    rounds = [drafting[size] * load for size, load in loads.items()]
    speed = float(accept_length / np.average(to_beat, weights=rounds))
    return replace(proof, requests=requests, speed=speed, costs=prices.source)


def _loads(steps: Mapping[int, int], rounds: int) -> dict[int, int]:
    """By size, the likely requests of a step. The series give only their sum, and large trees ran alone."""
    relative = {size: (size + 1) ** -LOAD_POWER for size in steps}
    scale = rounds / sum(count * relative[size] for size, count in steps.items())
    return {size: max(round(scale * each), 1) for size, each in relative.items()}
