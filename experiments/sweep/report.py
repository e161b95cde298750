"""The report of a sweep, from the content of sweep.json."""

from collections.abc import Iterator, Mapping
from typing import Any

from ddtree.analysis.recommendation import flag, predict
from ddtree.analysis.report.depth import acceptance_vs_depth
from ddtree.analysis.report.diagnosis import calibration, depth_curves, recall, splits, stop_causes
from ddtree.analysis.report.page import Report, Section, thinking_mode
from ddtree.analysis.report.tables import Table
from ddtree.analysis.report.tree import round_tree

from .figures import against_budget, round_cost, width_by_block

Result = Mapping[str, Any]
LIVE = "This drafter can't be replayed exactly, so every point ran live, and there is no diagnosis."


def sweep_report(result: Result) -> Report:
    sections = [*_verdict(result), *_recommendation(result)]
    sections += _diagnosis(result) if "diagnosis" in result else [_live_depths(result)]
    return Report(result["title"], [*sections, *_grid(result), _settings(result)])


def describe(setting: Mapping[str, Any]) -> str:
    if setting["tree"] == "plain":
        return "plain decoding"
    width = f", width {setting['width']}" if setting["width"] and setting["tree"] != "chain" else ""
    return f"{setting['tree']}, budget {setting['nodes']}{width}, block {setting['block_size']}"


def conclusion(result: Result) -> str:
    """The verdict and the recommendation, for a terminal."""
    return Report(result["title"], [*_verdict(result), *_recommendation(result)]).text()


def points_table(result: Result, exact: bool = False) -> Table:
    """`exact` gives the columns of sweep.csv."""
    rows = []
    for point in result["points"]:
        row = {name: point[name] for name in ("tree", "budget", "width", "block_size", "tokens", "rounds")}
        length = {"value": point["accept_length"], "low": point["low"], "high": point["high"]}
        if exact:
            row |= {f"accept_length_{end}".removesuffix("_value"): value for end, value in length.items()}
            rows.append(row | {"nodes": point["nodes"], "method": result["method"]})
        else:
            rows.append(row | {"nodes": point["nodes"], "accept length": length})
    return Table(rows)


def _verdict(result: Result) -> Iterator[Section]:
    if not (verdict := result.get("verdict")):
        yield Section("verdict", "No verdict", [LIVE])
        return
    where = f" at depth {verdict['depth']}" if verdict["depth"] else ""
    counts = f"{result['diagnosis']['rounds']} rounds of {result['prompts']} prompts"
    about = f"For {describe(result['diagnosed'])}, from {counts}. Brackets hold 95% intervals over prompts."
    text = [about, *verdict["evidence"], f"Next step: {verdict['next_step']}"]
    yield Section("verdict", f"Verdict: {verdict['name']}{where}", text)


def _recommendation(result: Result) -> Iterator[Section]:
    if not (found := result["recommendations"]):
        return
    rows = [
        {
            "requests": row["concurrency"],
            "context": row["context"],
            "fastest": describe(row),
            "accept length": row["accept_length"],
            "ms/round": row["ms_per_round"],
            "predicted tokens/s": row["tokens_per_s"],
            "predicted speed-up": row["speed_up"],
        }
        for row in found
    ]
    text = (
        f"Speeds are predicted from accept lengths and the measured time of a round, without prefill. Rounds "
        f"were timed in ddtree's own engine ({result['device']}); a server's costs can differ."
    )
    code = [f"# {row['concurrency']} at once, context {row['context']}\n{flag(row)}" for row in found]
    yield Section("recommendation", "What to serve", [text], table=Table(rows), code=code)


def _diagnosis(result: Result) -> Iterator[Section]:
    found, name = result["diagnosis"], describe(result["diagnosed"])
    depths = found["depths"]
    drafted = [row for row in depths if "recall" in row]
    columns = {
        "depth": "depth",
        "rounds": "tried",
        "accepted": "accepted",
        "given the depth before": "given",
        "share of all rounds": "reach",
        "if constant": "constant",
        "drafts": "first_tried",
        "first choice right": "first_choice",
    }
    yield Section(
        "acceptance_vs_depth",
        "Acceptance versus depth",
        [
            "The left curve falls even when nothing is wrong. A cliff shows on the right: where only the "
            "tree falls, the budget ran out; where the first choice falls too, the drafter fails."
        ],
        depth_curves(depths, result["verdict"]["depth"], f"{result['title']}: {name}"),
        Table([{title: row.get(key) for title, key in columns.items()} for row in depths]),
    )
    stops = found["stops"]
    rows = [{"depth": d + 1} | {cause: stops[cause][d] for cause in stops} for d in range(len(depths) + 1)]
    yield Section(
        "stop_causes",
        "Why rounds stopped",
        ["A round stops at the first depth that it doesn't accept."],
        stop_causes(stops, name),
        Table(
            [row for row, counts in zip(rows, zip(*stops.values(), strict=True), strict=True) if any(counts)]
        ),
    )
    ceilings = ", ".join(
        f"{v['value']:.2f} at width {k}" for k, v in found["ceilings"].items() if k != "tree"
    )
    yield Section(
        "recall",
        "Top-k recall and the ceiling",
        [
            f"The tree's accept length is {found['accept_length']['value']:.2f}. A perfect selector, which "
            f"accepts every token that is among the candidates, would reach {ceilings}."
        ],
        recall(drafted),
        Table(
            [
                {"depth": row["depth"], "drafts": row["seen"]}
                | {f"top {k}": v for k, v in row["recall"].items()}
                for row in drafted
            ]
        ),
    )
    yield Section(
        "calibration",
        "Calibration",
        ["Above the diagonal, the drafter is under-confident, and best-first trees stay too shallow."],
        calibration(found["calibration"], drafted),
        Table(
            [{"stated": b["stated"], "drafts": b["count"], "right": b["right"]} for b in found["calibration"]]
        ),
    )
    parts = [
        {"split": kind, "part": label, "prompts": part["prompts"], "rounds": part["rounds"]}
        | {"accept length": part["accept_length"], "first choice right": part["first_choice"]}
        for kind, labels in found["splits"].items()
        for label, part in labels.items()
    ]
    window = result["drafter"]["window"]
    note = f"The drafter's window is {window} tokens." if window else "The drafter has no attention window."
    yield Section(
        "splits", "By data set, context and reasoning", [note], splits(found["splits"]), Table(parts)
    )
    example = result["example"]
    kind = "that left the first choices" if example["branches"] else "of the run"
    yield Section(
        "tree",
        "One round",
        [f"One of the longest rounds {kind}, so not a typical one."],
        round_tree(example),
        code=[f"The output before it: {example['context']}"] if example["context"] else [],
    )


def _live_depths(result: Result) -> Section:
    best = {point["tree"]: point for point in sorted(result["points"], key=lambda p: p["accept_length"])}
    figure = acceptance_vs_depth({describe(point): point for point in best.values()}, result["title"])
    return Section("acceptance_vs_depth", "Acceptance versus depth", ["Each tree's best point."], figure)


def _grid(result: Result) -> Iterator[Section]:
    points, costs = result["points"], result["costs"]
    context = costs[0]["context"] if costs else 0
    speeds = {n: predict(points, costs, n, context) for n in dict.fromkeys(c["concurrency"] for c in costs)}
    text = ["Each budget at its best width and block size."]
    yield Section("budget", "Budget", text, against_budget(points, speeds), points_table(result))
    if figure := width_by_block(points, result["diagnosed"]):
        yield Section("width_by_block", "Width and block size", figure=figure)
    if costs:
        text = [
            f"Measured on {result['device']}: medians of interleaved rounds, with the lowest and highest."
        ]
        yield Section("cost", "The cost of a round", text, round_cost(costs), Table(costs))


def _settings(result: Result) -> Section:
    settings = {
        "drafter": result["drafter"]["description"],
        "thinking": thinking_mode(result["enable_thinking"]),
    }
    rows = [{"setting": name, "value": str(value)} for name, value in (settings | result["sampling"]).items()]
    return Section("settings", "Settings", ["run.json has all of them."], table=Table(rows))


REPORTS = {"sweep.json": sweep_report}
