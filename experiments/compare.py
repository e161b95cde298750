"""The main job: the chosen tree beside its baselines, on the same prompts."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from tabulate import tabulate
from tqdm import tqdm

from ddtree.builders import TREES, check_tree
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.figures.depth import acceptance_vs_depth
from ddtree.figures.style import save
from ddtree.hub import read_json
from ddtree.sampling import SamplingParams
from ddtree.stats import survival

from .setup import Models, Request, load_requests, plain, sampling_params
from .store import open_run, write_json, write_text

SUMMARY_FORMAT = 1
Row = dict[str, Any]  # one arm's result for one prompt


def run(cfg: DictConfig, folder: Path) -> None:
    names, params, requests = arm_names(cfg), sampling_params(cfg), load_requests(cfg)
    digest = hashlib.sha256(json.dumps([request.ids for request in requests]).encode()).hexdigest()
    open_run(folder, {**plain(cfg), "prompts": digest})
    models = Models.load(cfg)
    engines = {name: models.engine(name) for name in names}
    rows = generate(engines, requests, params, folder / "results")

    arms = {
        name: summarise(rows[name], rows.get("plain"), _depth(engine)) for name, engine in engines.items()
    }
    write_json(folder / "summary.json", {"format": SUMMARY_FORMAT, "arms": arms})
    write_text(
        folder / "generations.jsonl", "".join(json.dumps(r) + "\n" for name in names for r in rows[name])
    )
    title = f"{Path(cfg.target.path).name}, {len(requests)} prompts"
    save(acceptance_vs_depth(arms, title), folder / "acceptance_vs_depth")
    print(f"\n{table(arms)}\n\nResults are in {folder}")


def arm_names(cfg: DictConfig) -> list[str]:
    check_tree(cfg.tree.name, cfg.tree.budget, plain(cfg.tree.width))
    baselines = [cfg.baselines] if isinstance(cfg.baselines, str) else list(cfg.baselines or ())
    if unknown := set(baselines) - {"plain", *TREES}:
        raise DDTreeError(f"unknown baselines {sorted(unknown)}; choose from plain, {', '.join(TREES)}")
    return ["plain"] if cfg.drafter.path is None else list(dict.fromkeys([*baselines, cfg.tree.name]))


def _depth(engine: Engine) -> int:
    return engine.speculation.builder.max_depth if engine.speculation else 0


def generate(
    engines: dict[str, Engine], requests: Sequence[Request], params: SamplingParams, folder: Path
) -> dict[str, list[Row]]:
    """Every arm's rows. Each is saved as it ends, and those already in `folder` are not run again."""
    files = {name: [folder / name / f"{i:06d}.json" for i in range(len(requests))] for name in engines}
    for engine in engines.values():
        engine.warm_up([request.ids for request in requests], params)
    batch_size = next(iter(engines.values())).batch_size
    turn = 1 if batch_size == 1 else 4 * batch_size  # arms take turns, so a slow spell hits them alike
    done = sum(file.exists() for arm in files.values() for file in arm)
    with tqdm(total=len(engines) * len(requests), initial=done, desc="generating") as progress:
        for first in range(0, len(requests), turn):
            for name, engine in engines.items():
                todo = [
                    i for i in range(first, min(first + turn, len(requests))) if not files[name][i].exists()
                ]
                start = time.perf_counter()
                for place, output in engine.as_completed([requests[i].ids for i in todo], params):
                    seconds, index = time.perf_counter() - start, todo[place]
                    row = {"arm": name, "index": index, "source": requests[index].source, **vars(output)}
                    write_json(files[name][index], row | {"seconds": seconds})
                    progress.update()
                    start = time.perf_counter()
    return {name: [read_json(file) for file in arm] for name, arm in files.items()}


def summarise(rows: Sequence[Row], plain_rows: Sequence[Row] | None, depth: int) -> dict[str, Any]:
    summary = _totals(rows, depth)
    if plain_rows is not None:
        equal = [a["token_ids"] == b["token_ids"] for a, b in zip(rows, plain_rows, strict=True)]
        summary["prompts_equal_to_plain"] = sum(equal)
    sources = dict.fromkeys(row["source"] for row in rows)
    by_source = {name: _totals([row for row in rows if row["source"] == name], depth) for name in sources}
    return summary | {"sources": by_source}


def _totals(rows: Sequence[Row], depth: int) -> dict[str, Any]:
    lengths = [length for row in rows for length in row["accept_lengths"]]
    tokens, seconds = sum(lengths), sum(row["seconds"] for row in rows)
    return {
        "prompts": len(rows),
        "tokens": tokens,
        "rounds": len(lengths),
        "accept_length": tokens / len(lengths),
        "seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "ms_per_round": 1000 * seconds / len(lengths),
        "survival": survival(lengths, depth),
    }


def table(arms: dict[str, dict[str, Any]]) -> str:
    lines = []
    for name, arm in arms.items():
        line = {
            "arm": name,
            "accept length": arm["accept_length"],
            "ms/round": arm["ms_per_round"],
            "tokens/s": arm["tokens_per_s"],
        }
        if "plain" in arms:
            differing = arm["prompts"] - arm["prompts_equal_to_plain"]
            line["speed-up"] = arm["tokens_per_s"] / arms["plain"]["tokens_per_s"]
            line["equals plain"] = f"no: {differing} of {arm['prompts']} differ" if differing else "yes"
        lines.append(line)
    return tabulate(lines, headers="keys", floatfmt=".2f")
