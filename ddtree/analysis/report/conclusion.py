"""The verdict and the recommendation in words."""

import shlex
from collections.abc import Sequence

from ..diagnosis import Verdict
from ..recommendation import Recommendation
from .page import Section
from .tables import Table

AUTO_SIZE = 'With "size": "auto" the server takes a smaller tree whenever its own timings favour one.'


def verdict_section(verdict: Verdict, about: Sequence[str], name: str = "verdict") -> Section:
    text = [*about, *verdict.evidence, f"Next step: {verdict.next_step}"]
    return Section(name, f"Verdict: {verdict.headline}", text)


def recommendation_section(recommendations: Sequence[Recommendation], device: str) -> Section:
    text = [
        "Speeds are predicted from accept lengths and the measured time of a round, without prefill. Their "
        "intervals cover the choice of prompts and the noise of timing. Rounds were timed in ddtree's own "
        f"engine ({device}); a server's costs can differ."
    ]
    text += [_reasons(each) for each in recommendations if each.runner_up]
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
    return Section("recommendation", "What to serve", text, table=Table(rows), code=code)


def _reasons(chosen: Recommendation) -> str:
    sentences = [f"With {chosen.concurrency} at once and a context of {chosen.context}: {chosen.label}."]
    if rival := chosen.runner_up:
        sentences.append(f"Its speed is {rival.gain} times that of the runner-up, {rival.label}.")
        if rival.tokens_per_s >= chosen.tokens_per_s:
            sentences.append("That difference is noise, so the simpler setting is preferred.")
    chain = chosen.served_chain
    if chain is None:
        sentences.append("No chain was swept; set sweep.served_chain to compare with the one that you serve.")
    elif chain.shape == chosen.shape:
        sentences.append("It is the chain that is taken to be served today (sweep.served_chain).")
    else:
        sentences.append(
            f"It is {chain.gain} times as fast as a chain of {chain.nodes} tokens at block "
            f"{chain.block_size}, which is taken to be served today (sweep.served_chain)."
        )
    if verdict := chosen.verdict:
        sentences.append(f"The verdict at this setting is: {verdict.headline}. {verdict.evidence[0]}")
    return " ".join(sentences)


def _command(chosen: Recommendation) -> str:
    lines = [f"# {chosen.concurrency} at once, context {chosen.context}"]
    if chosen.python_path and chosen.speculative_config:
        lines.append(
            f"# The server must import {chosen.tree}: export PYTHONPATH={shlex.quote(chosen.python_path)}"
        )
    return "\n".join([*lines, chosen.flag])
