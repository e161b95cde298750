"""The report of the main job."""

from collections.abc import Iterator, Mapping

from ddtree.analysis.acceptance import AcceptCurve
from ddtree.analysis.report import Chapter, Report, Table, from_stored
from ddtree.analysis.report.conclusion import answer_first, gains_in_words, table_chapter, verdict_chapter
from ddtree.analysis.report.depth import depth_table, plot_depth
from ddtree.analysis.report.page import thinking_mode

from .summary import SUMMARY_FILE, Arm, Summary

SHOWN_DIFFERENCES = 3  # per arm, in the terminal
ROUNDING = (
    "A step is the spacing of the target's dtype at these logits. In 16 bits, a gap of a few steps is a tie "
    "that rounding broke either way, and target.dtype=float32 removes it. A larger gap is a bug, unless "
    "rounding moved one of the two tokens across the edge of top_k, top_p or min_p."
)
NEAR_TIES = (
    "Near ties: the target scores two tokens alike within the rounding of its dtype, so either is its own "
    "output. report.html lists them, and target.dtype=float32 removes nearly all."
)
LOGGED = "The logged answers were scored by replay, so nothing was timed; +experiment=sweep predicts speeds."
REPLAYED = "Every arm was replayed along the same texts, which vLLM decoded plainly."


def compare_report(summary: Summary) -> Report:
    arms = summary.arms
    drafting = {name: arm for name, arm in arms.items() if arm.survival}
    has_one_budget = len({arm.budget for arm in drafting.values()}) == 1
    curves = {
        name if has_one_budget else f"{name}, {arm.budget} nodes": arm.acceptance
        or AcceptCurve.pooled(arm.rounds, arm.survival)
        for name, arm in (drafting or arms).items()
    }
    cliff = summary.verdict.depth if summary.verdict else None
    figure = plot_depth(curves, block_end=summary.block_end, cliff=cliff, title=summary.title)
    about_speed = _about_replay(summary) or "Tokens per second include prefill."
    speed = Chapter("arms", "Speed", [about_speed], table=arms_table(arms))
    text = ["To learn why a curve falls, run the same command with +experiment=sweep."]
    method = [Chapter("acceptance_vs_depth", "Acceptance versus depth", text, table=depth_table(curves))]
    if parts := [row for name, arm in drafting.items() for row in _split_rows(name, arm)]:
        parts.sort(key=lambda row: str(row["split"]))
        text = [f"Thinking: {thinking_mode(summary.enable_thinking)}."]
        method.append(Chapter("splits", "By kind of text", text, table=Table(parts)))
    method += filter(None, [_differences_chapter(arms)])
    chapters = [chain_verdict(summary), speed, *table_chapter(summary.table)]
    return answer_first(summary.title, chapters, gains_in_words(summary.table), figure, method)


def chain_verdict(summary: Summary) -> Chapter:
    """With the tree's gain at the depths where the chain fails."""
    if summary.verdict is None:
        return Chapter("verdict", "No verdict", ["It is given on the chain, when that is one of the arms."])
    gains = [
        f"Depth {row.depth} is accepted in {row.chain_share:.1%} of the chain's rounds, and in "
        f"{row.tree_share:.1%} of {row.tree}'s"
        + (f": {row.gain} times as often." if row.chain_share else ".")
        for row in summary.deep_gains
    ]
    return verdict_chapter(summary.verdict, gains, "Verdict on the chain")


def terminal_text(summary: Summary) -> str:
    """The tables, and the differences from plain decoding that rounding doesn't explain."""
    lines = [arms_table(summary.arms).text()]
    lines += [Report("", table_chapter(summary.table)).text() + "\n"] if summary.table else []
    unexplained = {name: arm for name, arm in summary.arms.items() if _unexplained(arm)}
    if chapter := _differences_chapter(unexplained, SHOWN_DIFFERENCES):
        lines.append(Report("", [chapter]).text() + "\n")
    elif any(arm.differences for arm in summary.arms.values()):
        lines.append(NEAR_TIES)
    if about := _about_replay(summary):
        lines.append(about)
    return "\n".join(lines)


def _about_replay(summary: Summary) -> str | None:
    """None if the arms were decoded live."""
    arm = next(iter(summary.arms.values()))
    if summary.logged_answers:
        return LOGGED
    if arm.seconds > 0:
        return None
    if arm.predicted is None:
        return f"{REPLAYED} vLLM's steps could not be timed, so no speed is predicted."
    return (
        f"{REPLAYED} Speeds are predicted, without prefill, from the time of a step at batch size "
        f"{arm.predicted.concurrency} and {arm.predicted.context} tokens of context, in "
        f"{arm.predicted.device}."
    )


def arms_table(arms: Mapping[str, Arm]) -> Table:
    plain = arms.get("plain")
    rows = []
    for name, arm in arms.items():
        row = {"arm": name, "accept length": arm.accept_length}
        if arm.seconds > 0:
            row |= {"ms/round": arm.ms_per_round, "tokens/s": arm.tokens_per_s}
        if arm.predicted:
            row |= {"ms/round": arm.predicted.ms_per_round, "predicted tokens/s": arm.predicted.tokens_per_s}
        if arm.predicted and plain and plain.predicted:
            row["predicted speed-up"] = arm.predicted.tokens_per_s / plain.predicted.tokens_per_s
        if plain and plain.seconds > 0:
            row["speed-up"] = arm.tokens_per_s / plain.tokens_per_s
            row["equals plain"] = _equals_plain(arm)
        rows.append(row)
    return Table(rows)


def _unexplained(arm: Arm) -> int:
    """Outputs that differ by more than a near tie. One that merely ends elsewhere has no tie to show."""
    differing = 0 if arm.prompts_equal_to_plain is None else arm.prompts - arm.prompts_equal_to_plain
    return differing - sum(difference.is_near_tie for difference in arm.differences)


def _equals_plain(arm: Arm) -> str:
    differing = arm.prompts - (arm.prompts_equal_to_plain or 0)
    if _unexplained(arm):
        return f"no: {differing} of {arm.prompts} differ"
    return f"up to near ties, in {differing} of {arm.prompts}" if arm.differences else "yes"


def _split_rows(name: str, arm: Arm) -> Iterator[dict[str, object]]:
    for kind, parts in {"phase": arm.phases, **arm.splits}.items():
        for label, part in parts.items():
            length = part.interval or part.accept_length
            yield {"split": kind, "part": label, "arm": name, "rounds": part.rounds, "accept length": length}


def _differences_chapter(arms: Mapping[str, Arm], limit: int | None = None) -> Chapter | None:
    """The `limit` largest gaps of each arm, or all of them."""
    rows = [
        {
            "arm": name,
            "prompt": each.index,
            "output token": each.position,
            "plain has": each.plain_text,
            "arm has": each.text,
            "logit gap": each.gap,
            "step": each.step,
            "near tie": "yes" if each.is_near_tie else "no",
        }
        for name, arm in arms.items()
        for each in sorted(arm.differences, key=lambda each: (each.is_near_tie, -each.gap))[:limit]
    ]
    title = "Where outputs first leave plain decoding"
    return Chapter("differences", title, [ROUNDING], table=Table(rows)) if rows else None


REPORTS = {SUMMARY_FILE: from_stored(Summary, compare_report)}
