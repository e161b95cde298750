"""The verdict, the gain and the recommendation in words, and the page that leads with them."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from ddtree.serving.flags import speculative_flag

from ..acceptance import Score
from ..diagnosis.verdict import NO_CLIFF, Verdict
from ..plan import Plan
from ..recommendation import Recommendation
from ..statistics import Estimate
from .page import Chapter, Report
from .tables import Table, main_table

AUTO_SIZE = 'With "size": "auto" the server takes a smaller tree whenever its own timings favour one.'


def answer_first(
    title: str, summary: Sequence[Chapter], gains: Sequence[str], figure: Figure, method: Sequence[Chapter]
) -> Report:
    """A page whose first screen has the verdict that `summary` starts with, the gain, a flag and the plot."""
    verdict, *others = summary
    flags = [line for chapter in others for line in chapter.code]
    answer = Chapter("acceptance_vs_depth", verdict.title, [verdict.text[0], *gains], figure, code=flags[:1])
    evidence = [replace(verdict, title="The evidence", text=verdict.text[1:])] if verdict.text[1:] else []
    return Report(title, [answer, *others, *evidence, *method])


def verdict_chapter(verdict: Verdict, about: Sequence[str], title: str = "Verdict") -> Chapter:
    text = [*verdict.evidence, f"Next step: {verdict.next_step}", *about]
    return Chapter("verdict", f"{title}: {verdict.headline}", text)


def gains_in_words(table: Sequence[Score]) -> list[str]:
    """A line on all the data sets together, whose rows come last."""
    phrases = [
        f"{row.tree} at budget {row.budget} has {row.accept_length:.2f}"
        + (
            f", {Estimate(row.gain, row.gain_low, row.gain_high)} times {row.baseline}'s"
            if row.tree != row.baseline
            else ""
        )
        for row in table
        if row.source == table[-1].source
    ]
    return [f"Accept length: {'; '.join(phrases)}."] if phrases else []


def table_chapter(table: Sequence[Score]) -> list[Chapter]:
    """None where there is no table."""
    text = ["Tokens a round, with 95% intervals over prompts. Gains are paired by prompt."]
    return [Chapter("main", "Accept length", text, table=main_table(map(vars, table)))] if table else []


def plan_chapter(plan: Plan) -> Chapter:
    """The one flag for a server. It is left out if it would lose."""
    flag = [speculative_flag(plan.speculative_config)]
    if plan.over_best_chain is None:
        wanted = {"rounds": plan.missing_rounds, "requests": plan.missing_requests}
        more = " and ".join(f"{count} more {name}" for name, count in wanted.items() if count)
        text = [f"No speed is given: that needs {more} among those that trees are estimated on."]
        return Chapter("recommendation", "What to serve", text, code=flag)
    pays = plan.over_best_chain.value >= 1
    advice = f"Serve {plan.tree}, whose size follows the load." if pays else "Serve vLLM's own chain."
    text = [
        f"{advice} Over this traffic's loads, {plan.tree} is predicted to be {plan.over_best_chain} times as "
        f"fast as the best fixed chain at each load, and {plan.over_served_chain} times as fast as your "
        f"chain of {plan.served_chain} tokens (sweep.served_chain).",
        f"Accept lengths are estimated with each request's own sampling. They are priced with {plan.costs}, "
        f"whatever the tree, plus an estimate for attention at the mean context of {plan.context:,} tokens. "
        "Prefill is left out, and intervals cover only the choice of requests.",
    ]
    table = Table([{name.replace("_", " "): cell for name, cell in vars(row).items()} for row in plan.loads])
    return Chapter("recommendation", "What to serve", text, table=table, code=flag if pays else [])


def recommendation_chapter(recommendations: Sequence[Recommendation], device: str) -> Chapter:
    text = [line for each in recommendations if each.runner_up for line in _reasons(each)]
    text.append(
        "Speeds are predicted from accept lengths and the measured time of a round, without prefill. Their "
        "intervals cover the choice of prompts and the noise of timing. "
        + (
            f"Steps were timed on made-up requests in {device}."
            if device.startswith("vLLM")
            else f"Rounds were timed in ddtree's own engine ({device}); a server's costs can differ."
        )
    )
    if any(each.speculative_config for each in recommendations):
        text.append(AUTO_SIZE)
    rows = [
        {
            "requests": each.concurrency,
            "context": each.context,
            "serve": each.label,
            "accept length": each.accept_length,
            "ms/round": each.ms_per_round,
            "predicted tokens/s": each.tokens_per_s_interval or each.tokens_per_s,
            "predicted speed-up": each.speed_up_interval or each.speed_up,
        }
        for each in recommendations
    ]
    code = [_command(each) for each in recommendations]
    return Chapter("recommendation", "What to serve", text, table=Table(rows), code=code)


def _reasons(chosen: Recommendation) -> Iterator[str]:
    yield f"With {chosen.concurrency} at once and a context of {chosen.context}, serve {chosen.label}."
    if rival := chosen.runner_up:
        is_noise = rival.tokens_per_s >= chosen.tokens_per_s
        why = " That difference is noise, so the simpler setting is preferred." if is_noise else ""
        yield f"- It is {rival.gain} times as fast as the runner-up, {rival.label}.{why}"
    chain = chosen.served_chain
    if chain is None:
        yield "- No chain was swept; set sweep.served_chain to compare with the one that you serve."
    elif chain.shape == chosen.shape:
        yield "- It is the chain that is taken to be served today (sweep.served_chain)."
    else:
        yield (
            f"- It is {chain.gain} times as fast as a chain of {chain.nodes} tokens at block "
            f"{chain.block_size}, which is taken to be served today (sweep.served_chain)."
        )
    if verdict := chosen.verdict:
        why = "" if verdict.name == NO_CLIFF else f" {verdict.evidence[0]}"
        yield f"- Its own verdict: {verdict.headline}.{why}"


def _command(chosen: Recommendation) -> str:
    lines = [f"# {chosen.concurrency} at once, context {chosen.context}"]
    if chosen.python_path and chosen.speculative_config:
        lines.append(
            f"# The server must import {chosen.tree}: export PYTHONPATH={shlex.quote(chosen.python_path)}"
        )
    return "\n".join([*lines, chosen.flag])
