"""From a diagnosis to a verdict, its evidence and the next step. docs/cliff.md explains the rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..recordings import DrafterFacts

MIN_PROMPTS, MIN_ROUNDS = 4, 100
MIN_TRIED = 30  # at one depth, or in one split
FALL, SURE_FALL = 0.6, 0.8  # a cliff keeps less than FALL, and its whole interval less than SURE_FALL
MIN_REACH = 0.05  # a drafter's cliff matters if this share of its drafts gets there
MIN_LOSS = 0.1  # a budget's cliff matters if it costs this share of the tokens per round
BROKEN = 0.05  # no working drafter's first token is right less often
MISCONFIGURED = "suspected misconfiguration"

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    name: str
    evidence: list[str]
    next_step: str
    depth: int | None = None  # of a cliff


def judge(diagnosis: Fields, facts: DrafterFacts) -> Verdict:
    """A misconfiguration comes first, then the shallower cliff. Other findings join its evidence."""
    rounds, prompts = diagnosis["rounds"], diagnosis["prompts"]
    rows = [row for row in diagnosis["depths"] if "first_choice" in row]
    if rounds < MIN_ROUNDS or prompts < MIN_PROMPTS or rows[0]["tried"] < MIN_TRIED:
        return Verdict(
            "too few rounds",
            [
                f"There are {rounds} rounds from {prompts} prompts, and {rows[0]['tried']} had a token to "
                f"draft. A verdict needs {MIN_ROUNDS} rounds, {MIN_PROMPTS} prompts and {MIN_TRIED} drafts."
            ],
            "Raise data.limit or sampling.max_tokens.",
        )
    cliffs = [found for found in (_drafter_cliff(rows, facts), _budget_cliff(diagnosis, rows)) if found]
    faults = [found for found in (_broken(rows), _window(diagnosis, facts), _thinking(diagnosis)) if found]
    findings = faults + sorted(cliffs, key=lambda v: (v.name != MISCONFIGURED, v.depth))
    if not findings:
        return _no_cliff(diagnosis, rows, facts)
    first, also = findings[0], [f"Also: {other.evidence[0]}" for other in findings[1:]]
    return Verdict(first.name, first.evidence + also, first.next_step, first.depth)


def _share(found: Fields) -> str:
    return f"{found['value']:.0%} ({found['low']:.0%} to {found['high']:.0%})"


def _loss(row: Fields) -> str:
    return f"Keeping the chain of first choices from there on would add {_share(row['lost'])} to each round."


def _falls(kept: Fields, count: int) -> bool:
    return (
        count >= MIN_TRIED and kept["value"] is not None and kept["value"] < FALL and kept["high"] < SURE_FALL
    )


def _broken(rows: list[Fields]) -> Verdict | None:
    if (first := rows[0]["first_choice"])["high"] >= BROKEN:
        return None
    return Verdict(
        MISCONFIGURED,
        [f"Even at depth 1, the drafter's first choice is right in only {_share(first)} of drafts."],
        "Check that the drafter was trained for this target, that its taps and alignment are those of its "
        "training, and that it doesn't overflow (try target.dtype=float32).",
    )


def _window(diagnosis: Fields, facts: DrafterFacts) -> Verdict | None:
    past = diagnosis["past_window"]
    if not (past and _falls(past["kept"], past["rounds"])):
        return None
    return Verdict(
        MISCONFIGURED,
        [
            f"Past the drafter's window of {facts.window} tokens its first choice is right "
            f"{_share(past['here'])} of the time, against {_share(past['elsewhere'])} within it."
        ],
        "Check sliding_window and layer_types in the drafter's config.json against its training. If they are "
        "right, it was not trained on contexts this long.",
    )


def _thinking(diagnosis: Fields) -> Verdict | None:
    inside = diagnosis["in_reasoning"]
    if not (inside and _falls(inside["kept"], inside["rounds"])):
        return None
    return Verdict(
        MISCONFIGURED,
        [
            f"In reasoning the drafter's first choice is right {_share(inside['here'])} of the time, "
            f"against {_share(inside['elsewhere'])} in answers."
        ],
        "The drafter may have been trained with thinking off. Compare a run with "
        "data.chat_template_kwargs.enable_thinking=false, or use a drafter trained on reasoning.",
    )


def _drafter_cliff(rows: list[Fields], facts: DrafterFacts) -> Verdict | None:
    enough = MIN_REACH * rows[0]["first_tried"]
    reached = (row for row in rows if row["first_tried"] >= enough)
    row = next((row for row in reached if _falls(row["first_choice_fall"], row["first_tried"])), None)
    if row is None:
        return None
    depth, offset = row["depth"], facts.block_size - facts.depth
    evidence = [
        f"At depth {depth} the drafter's first choice is right in {_share(row['first_choice'])} of "
        f"{row['first_tried']} drafts that were right until then, against {_before(rows, depth):.0%} above.",
        "That is measured from every position with no tree, so no budget changes it.",
    ]
    if facts.reads_target and depth + offset > facts.trained_block_size:  # others aren't trained on blocks
        trained = facts.trained_block_size
        evidence.append(f"It runs at block size {facts.block_size}, but was trained at {trained}.")
        return Verdict(MISCONFIGURED, evidence, f"Set drafter.block_size={trained}.", depth)
    step = (
        f"Use drafter.block_size={depth - 1 + offset} and spend the budget on width. To get deeper, the "
        "drafter needs training on text like this, or a head that reads each token's parent."
    )
    return Verdict("drafter cliff", evidence, step, depth)


def _before(rows: list[Fields], depth: int) -> float:
    above = rows[: depth - 1]
    right = sum(row["first_choice"]["value"] * row["first_tried"] for row in above)
    return float(right / sum(row["first_tried"] for row in above))


def _budget_cliff(diagnosis: Fields, rows: list[Fields]) -> Verdict | None:
    def is_cut(row: Fields) -> bool:
        """The tree falls where the drafter still offers the right token first."""
        return _falls(row["fall"], row["tried"]) and row["offered"]["low"] > row["given"]["high"]

    cuts = [row for row in rows if is_cut(row) and row["lost"]["value"] >= MIN_LOSS]
    if not cuts:
        return None
    # `lost` covers a depth and all deeper ones. The cliff is the depth that loses most by itself.
    deeper = [row["lost"]["value"] for row in rows[1:]] + [0.0]
    row = max(cuts, key=lambda row: row["lost"]["value"] - deeper[row["depth"] - 1])
    length, chain = diagnosis["accept_length"]["value"], diagnosis["ceilings"]["1"]["value"]
    evidence = [
        f"At depth {row['depth']} the tree accepts in {_share(row['given'])} of {row['tried']} rounds, "
        f"though the first choice is right in {_share(row['offered'])} of them: the budget ran out.",
        _loss(row),
        f"Accept length is {length:.2f}; a chain through the whole block has {chain:.2f}.",
    ]
    stated, right = rows[0]["stated"]["value"], rows[0]["first_choice"]["value"]
    if stated < right - 0.1:
        evidence.append(
            f"The drafter is under-confident, which keeps a best-first tree shallow: at depth 1 it states "
            f"{stated:.0%} and is right {right:.0%} of the time."
        )
    step = "Raise tree.budget or lower tree.width" + (", or use tree=chain." if chain > length else ".")
    return Verdict("budget cliff", evidence, step, row["depth"])


def _no_cliff(diagnosis: Fields, rows: list[Fields], facts: DrafterFacts) -> Verdict:
    known = [row for row in rows if row["first_tried"] >= MIN_TRIED]
    shares = [row["first_choice"]["value"] for row in known]
    evidence = [
        f"Down to depth {known[-1]['depth']}, the drafter's first choice is right {min(shares):.0%} to "
        f"{max(shares):.0%} of the time, given the ones before. The curve falls because that compounds."
    ]
    if len(known) < len(rows):
        evidence.append(f"Fewer than {MIN_TRIED} drafts get further, which is too few to judge.")
    if last := next((row for row in rows if _falls(row["fall"], row["tried"])), None):
        evidence.append(f"The tree thins out at depth {last['depth']}. {_loss(last)}")
    step = "Nothing needs repair. Choose the budget by speed; going deeper takes a more accurate drafter."
    if (ended := sum(diagnosis["stops"]["end of block"]) / diagnosis["rounds"]) >= 0.2:
        evidence.append(f"{ended:.0%} of rounds accept the whole block.")
        if not facts.reads_target:
            step = "A larger drafter.block_size would go deeper. Choose it and the budget by speed."
        elif facts.block_size < facts.trained_block_size:
            step = f"Try a larger drafter.block_size, up to the {facts.trained_block_size} it was trained at."
        else:
            step = "Choose the budget by speed; going deeper takes a drafter trained on longer blocks."
    return Verdict("no cliff", evidence, step)
