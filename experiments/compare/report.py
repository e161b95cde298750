"""The report of the main job."""

from collections.abc import Iterator, Mapping

from ddtree.analysis.acceptance import AcceptCurve
from ddtree.analysis.report import Chapter, Report, Table, from_stored
from ddtree.analysis.report.depth import Curve, acceptance_vs_depth
from ddtree.analysis.report.page import thinking_mode

from .summary import SUMMARY_FILE, Arm, Part, Summary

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
    curves = [
        Curve(name, name, arm.acceptance or AcceptCurve.pooled(arm.rounds, arm.survival))
        for name, arm in drafting.items()
    ]
    shares = [
        {"depth": place + 1}
        | {name: arm.survival[place] for name, arm in drafting.items() if place < len(arm.survival)}
        for place in range(max(len(arm.survival) for arm in arms.values()))
    ]
    about_speed = _about_replay(summary) or "Tokens per second include prefill."
    sections = [
        Chapter("arms", "Speed", [about_speed], table=arms_table(arms)),
        Chapter(
            "acceptance_vs_depth",
            "Acceptance versus depth",
            ["To learn why a curve falls, run the same command with +experiment=sweep."],
            acceptance_vs_depth(curves, summary.title),
            Table(shares) if shares else None,
        ),
    ]
    if parts := [row for name, arm in drafting.items() for row in _split_rows(name, arm)]:
        parts.sort(key=lambda row: str(row["split"]))
        text = [f"Thinking: {thinking_mode(summary.enable_thinking)}."]
        sections.append(Chapter("splits", "By kind of text", text, table=Table(parts)))
    if differences := _differences_section(arms):
        sections.append(differences)
    return Report(summary.title, sections)


def terminal_text(summary: Summary) -> str:
    """The table of arms, and the differences from plain decoding that rounding doesn't explain."""
    lines = [arms_table(summary.arms).text()]
    unexplained = {name: arm for name, arm in summary.arms.items() if not _has_only_near_ties(arm)}
    if section := _differences_section(unexplained, SHOWN_DIFFERENCES):
        lines.append(Report("", [section]).text() + "\n")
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


def _differing(arm: Arm) -> int:
    return 0 if arm.prompts_equal_to_plain is None else arm.prompts - arm.prompts_equal_to_plain


def _has_only_near_ties(arm: Arm) -> bool:
    """An output that merely ends elsewhere than plain decoding's has no first difference, and is no tie."""
    return sum(difference.is_near_tie for difference in arm.differences) == _differing(arm)


def _equals_plain(arm: Arm) -> str:
    if not _differing(arm):
        return "yes"
    if _has_only_near_ties(arm):
        return f"up to near ties, in {_differing(arm)} of {arm.prompts}"
    return f"no: {_differing(arm)} of {arm.prompts} differ"


def _split_rows(name: str, arm: Arm) -> Iterator[dict[str, object]]:
    sources = {label: Part(own.tokens, own.rounds, own.accept_length) for label, own in arm.sources.items()}
    for kind, parts in {"data set": sources, "phase": arm.phases, **arm.splits}.items():
        for label, part in parts.items():
            accept_length = part.interval or part.accept_length
            yield {
                "split": kind,
                "part": label,
                "arm": name,
                "rounds": part.rounds,
                "accept length": accept_length,
            }


def _differences_section(arms: Mapping[str, Arm], limit: int | None = None) -> Chapter | None:
    """The `limit` largest gaps of each arm, or all of them."""
    rows = [
        {
            "arm": name,
            "prompt": found.index,
            "output token": found.position,
            "plain has": found.plain_text,
            "arm has": found.text,
            "logit gap": found.gap,
            "step": found.step,
            "near tie": "yes" if found.is_near_tie else "no",
        }
        for name, arm in arms.items()
        for found in sorted(arm.differences, key=lambda found: (found.is_near_tie, -found.gap))[:limit]
    ]
    title = "Where outputs first leave plain decoding"
    return Chapter("differences", title, [ROUNDING], table=Table(rows)) if rows else None


REPORTS = {SUMMARY_FILE: from_stored(Summary, compare_report)}
