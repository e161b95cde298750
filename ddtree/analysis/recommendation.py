"""The fastest setting to serve, from replayed accept lengths and measured costs."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..hub import SHIPPED

Row = Mapping[str, Any]
SETTING = ("tree", "budget", "width", "block_size", "nodes", "accept_length")
PLAIN = dict(zip(SETTING, ("plain", 0, None, None, 0, 1.0), strict=True))


def predict(
    points: Sequence[Row], costs: Sequence[Row], concurrency: int, context: int
) -> list[dict[str, Any]]:
    """Plain decoding and every point, fastest first. Speeds leave out prefill, and are predictions."""
    ms = {
        (cost["tree"], cost["nodes"], cost["block_size"]): cost["ms"]["value"]
        for cost in costs
        if (cost["concurrency"], cost["context"]) == (concurrency, context)
    }
    rows = []
    for point in (PLAIN, *(point for point in points if point["nodes"])):
        each = ms[point["tree"], point["nodes"], point["block_size"]]
        speed = {
            "ms_per_round": each,
            "tokens_per_s": 1000 * concurrency * point["accept_length"] / each,
            "speed_up": point["accept_length"] * ms["plain", 0, None] / each,
        }
        rows.append({name: point[name] for name in SETTING} | speed)
    # Of equals, the simplest: plain decoding, then the fewest nodes, then no width to set.
    return sorted(rows, key=lambda row: (-row["tokens_per_s"], row["nodes"], row["width"] is not None))


def recommend(
    points: Sequence[Row], costs: Sequence[Row], drafter: str | None, head: str | None = None
) -> list[dict[str, Any]]:
    """One row for each concurrency and context. `head` is the adaptive tree's, if the sweep named one.

    `speculative_config` is None where plain decoding wins, and without a `drafter` that vLLM can load.
    """
    rows = []
    for concurrency, context in dict.fromkeys((cost["concurrency"], cost["context"]) for cost in costs):
        best = predict(points, costs, concurrency, context)[0]
        options = {name: best[name] for name in ("tree", "width", "block_size") if best[name] is not None}
        if head and best["tree"] == "adaptive":
            options["head"] = head
        config = {
            "method": "ddtree",
            "model": drafter,
            "num_speculative_tokens": best["nodes"],
            "speculator_options": options,
        }
        where = {"concurrency": concurrency, "context": context}
        rows.append(where | best | {"speculative_config": config if best["nodes"] and drafter else None})
    return rows


def flag(recommendation: Row) -> str:
    """For a shell, after `vllm serve TARGET`."""
    row, config = recommendation, recommendation["speculative_config"]
    if not row["nodes"]:
        return "no speculation: leave out --speculative-config"
    if config is None:
        keys = f"tree={row['tree']} tree.budget={row['nodes']} tree.width={json.dumps(row['width'])}"
        keys += f" drafter.block_size={row['block_size']}"
        return f"the vLLM plugin takes block drafters only; in ddtree, use {keys}"
    if config["model"].startswith("shipped:"):
        config = config | {"model": str(SHIPPED / config["model"].removeprefix("shipped:"))}
    return f"--speculative-config {shlex.quote(json.dumps(config))}"
