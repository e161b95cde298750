"""From the prompts' files to the sweep's result."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ddtree.analysis.diagnosis import diagnose, judge
from ddtree.analysis.statistics import Bootstrap, estimate
from ddtree.files import check_format
from ddtree.hub import read_json

from .points import Point
from .prompts import PROMPT_FORMAT, interest


def merge(files: Sequence[Path], points: Sequence[Point], focus: Point) -> dict[str, Any]:
    """Reads one file at a time, and keeps only counts."""
    histograms = [np.zeros(point.builder.max_depth + 1, int) for point in points]
    tokens, rounds = np.zeros((2, len(files), len(points)), int)
    lengths, tallies, examples = [], [], list[Any]()
    for index, file in enumerate(files):
        saved = read_json(file)
        check_format(file, saved.get("format"), PROMPT_FORMAT)
        lengths.append(saved["length"])
        for place, counts in enumerate(saved["histograms"]):
            histograms[place][: len(counts)] += counts
            tokens[index, place], rounds[index, place] = (
                np.dot(counts, range(1, len(counts) + 1)),
                sum(counts),
            )
        if "tally" in saved:
            tallies.append(saved["tally"])
            examples = [max([*examples, saved["example"]], key=interest)]

    bootstrap, rows = Bootstrap(len(files)), []
    accept_lengths = bootstrap.totals(tokens) / bootstrap.totals(rounds)
    for place, (point, counts) in enumerate(zip(points, histograms, strict=True)):
        length, reach = estimate(accept_lengths[:, place]), 1 - counts.cumsum()[:-1] / counts.sum()
        totals = {"tokens": int(tokens[:, place].sum()), "rounds": int(counts.sum())}
        interval = {"low": length["low"], "high": length["high"], "survival": reach.round(4).tolist()}
        rows.append(point.fields() | totals | {"accept_length": float(accept_lengths[0, place])} | interval)
    result = {
        "prompts": len(files),
        "median_length": int(np.median(lengths)),
        "method": "replay" if tallies else "live",
        "drafter": asdict(focus.facts),
        "diagnosed": focus.fields(),
        "points": rows,
    }
    if not tallies:
        return result
    diagnosis = diagnose(tallies, focus.facts.window)
    verdict = asdict(judge(diagnosis, focus.facts))
    return result | {"diagnosis": diagnosis, "verdict": verdict, "example": examples[0]}
