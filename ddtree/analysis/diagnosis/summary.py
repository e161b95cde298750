"""From the prompts' counts to shares with intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..statistics import Bootstrap, estimate, ratio
from .tally import CAUSES, context_names, recall_widths

Tally = Mapping[str, Any]


class _Totals(dict[str, np.ndarray]):
    """Each count summed over the prompts that have it, as [1 + draws, ...]."""

    def __init__(self, bootstrap: Bootstrap, tallies: Sequence[Tally | None]) -> None:
        example = next(t for t in tallies if t)
        for name in example.keys() - {"splits"}:
            nothing = np.zeros(np.shape(example[name]))
            self[name] = bootstrap.totals(np.array([t[name] if t else nothing for t in tallies]))
        self.prompts = sum(t is not None for t in tallies)


def diagnose(tallies: Sequence[Tally], window: int = 0) -> dict[str, Any]:
    """docs/cliff.md lists the fields. `window` is what `tally` was given."""
    bootstrap = Bootstrap(len(tallies))
    total = _Totals(bootstrap, tallies)
    splits: dict[str, dict[str, _Totals]] = {}
    for kind in tallies[0]["splits"]:
        labels = list(dict.fromkeys(label for t in tallies for label in t["splits"][kind]))
        if kind == "context":
            labels.sort(key=context_names(window).index)
        splits[kind] = {x: _Totals(bootstrap, [t["splits"][kind].get(x) for t in tallies]) for x in labels}
    widths = recall_widths(2 ** (total["recalled"].shape[1] - 1))
    contexts, phases = splits["context"], splits["phase"]
    within = context_names(window)[:2] if window else list(contexts)
    count, stated, right = total["bins"].transpose(1, 0, 2)
    return _overview(total) | {
        "depths": _depths(total, widths),
        "stops": dict(zip(CAUSES, total["stops"][0].astype(int).tolist(), strict=True)),
        "calibration": [
            {
                "count": int(n),
                "stated": round(stated[0, b] / n, 4),
                "right": estimate(ratio(right, count)[:, b]),
            }
            for b, n in enumerate(count[0])
            if n
        ],
        "ceilings": {
            str(name): estimate(ratio(total["tokens"], total["ceiling_rounds"][:, place]))
            for place, name in enumerate(["tree", *widths])
        },
        "splits": {kind: {x: _overview(t) for x, t in found.items()} for kind, found in splits.items()},
        "past_window": _contrast(
            [t for x, t in contexts.items() if x not in within],
            [t for x, t in contexts.items() if x in within],
        ),
        "in_reasoning": _contrast(
            *([t for x, t in phases.items() if x == p] for p in ("reasoning", "answer"))
        ),
    }


def _overview(total: _Totals) -> dict[str, Any]:
    given = ratio(total["accepted"], total["tried"])
    return {
        "prompts": total.prompts,
        "rounds": int(total["rounds"][0]),
        "tokens": int(total["tokens"][0]),
        "accept_length": estimate(ratio(total["tokens"], total["rounds"])),
        "first_choice": estimate(_accuracy([total])),
        "by_depth": [{"tried": int(n), **estimate(given[:, d])} for d, n in enumerate(total["tried"][0])],
    }


def _accuracy(parts: Sequence[_Totals]) -> np.ndarray:
    """How often the first choice is right, given that the earlier ones were, over all depths."""
    right, tried = (
        np.sum([part[name].sum(1) for part in parts], 0) for name in ("first_right", "first_tried")
    )
    return ratio(right, tried)


def _contrast(here: Sequence[_Totals], there: Sequence[_Totals]) -> dict[str, Any] | None:
    """The drafter in one part of the texts against another. `kept` compares its runs of first choices."""
    if not (here and there):
        return None
    sides, depths = (_accuracy(here), _accuracy(there)), np.arange(here[0]["first_tried"].shape[1]) + 1
    runs = [(side[:, None] ** depths).sum(1) for side in sides]
    return {
        "here": estimate(sides[0]),
        "elsewhere": estimate(sides[1]),
        "kept": estimate(ratio(runs[0], runs[1])),
        "rounds": min(int(sum(part["rounds"][0] for part in parts)) for parts in (here, there)),
    }


def _fall(right: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """The share right at each depth, over the share at all depths before it."""
    return ratio(ratio(right, tried), ratio(right.cumsum(1) - right, tried.cumsum(1) - tried))


def _depths(t: _Totals, widths: Sequence[int]) -> list[dict[str, Any]]:
    """Past the block's end, a row has only the tree's columns."""
    block = t["seen"].shape[1]
    shares = {
        "given": ratio(t["accepted"], t["tried"]),
        "fall": _fall(t["accepted"], t["tried"]),
        "reach": ratio(t["accepted"], t["rounds"][:, None]),
        "ceiling": ratio(t["ceiling_accepted"], t["ceiling_rounds"][:, :1]),
        "offered": ratio(t["offered"], t["tried"][:, :block]),
        "lost": ratio(t["lost"][:, ::-1].cumsum(1)[:, ::-1], t["tokens"][:, None]),
        "first_choice": ratio(t["first_right"], t["first_tried"]),
        "first_choice_fall": _fall(t["first_right"], t["first_tried"]),
        "stated": ratio(t["stated"], t["seen"]),
    }
    recall, rows = ratio(t["recalled"], t["seen"][:, None]), []
    # Over all depths: a tree is widest at the first, so that depth's rate would make any curve look bad.
    constant = t["accepted"][0].sum() / max(t["tried"][0].sum(), 1)
    for d in range(t["tried"].shape[1]):
        row: dict[str, Any] = {"depth": d + 1, "constant": round(constant ** (d + 1), 4)}
        counts = ("tried", "accepted", "first_tried", "seen") if d < block else ("tried", "accepted")
        row |= {name: int(t[name][0, d]) for name in counts}
        row |= {name: estimate(share[:, d]) for name, share in shares.items() if d < share.shape[1]}
        if d < block:
            row["recall"] = {str(k): estimate(recall[:, place, d]) for place, k in enumerate(widths)}
        rows.append(row)
    return rows
