"""`+experiment=serve_bench`: serve each arm in turn, and set its speed against vLLM's best chain."""

import os
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ddtree.analysis.report.tables import Table
from ddtree.analysis.statistics import spread
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import environment, open_run
from ddtree.experiments.record.turns import Workload
from ddtree.files import check_format, damaged, write_json, write_text
from ddtree.hub import read_json
from ddtree.serving import installed_vllm

from ..servers import server
from .arms import ServeBenchSettings, all_arms, is_stock_chain, serve_command
from .client import ServerLoad, measure, prompts_of

FORMAT = 1


class Measured(BaseModel):
    """What the table needs from a result of `vllm bench serve`, which is stored whole."""

    output_throughput: float
    median_ttft_ms: float
    mean_tpot_ms: float
    spec_decode_acceptance_length: float | None = None  # Only vLLM's counters give one.
    running: float | None = None


def run(settings: ServeBenchSettings, folder: Path) -> None:
    serve = settings.serve
    for arm in serve.arms:  # A bad arm is refused before anything is fetched.
        serve_command(settings, arm, longest_prompt=0)
    if not installed_vllm():
        raise DDTreeError('this benchmark needs vLLM: pip install ".[vllm]"')
    workload = Workload.read(settings.target.checkpoint, settings.data)
    loads = [ServerLoad(level, context) for context, level in product(serve.contexts, serve.concurrency)]
    prompts = {load: prompts_of(workload, load) for load in loads}
    longest_prompt = max(len(ids) for load in loads for ids in prompts[load])
    open_run(folder, settings)

    def file_of(arm: str, repeat: int, load: ServerLoad) -> Path:
        context = f"-{load.context}" if load.context else ""
        return folder / "results" / arm / f"{repeat}-{load.concurrency}{context}.json"

    def measure_arm(arm: str, repeat: int, missing: list[ServerLoad]) -> None:
        serving: Any = nullcontext(serve.url)
        if not serve.url:
            command = serve_command(settings, arm, longest_prompt)
            serving = server(command, folder / f"{arm}.log", serve.start_timeout)
        with serving as url:
            for load in missing:
                texts = [workload.encoder.tokenizer.decode(ids) for ids in prompts[load]]
                measured = measure(settings, url, texts, load, folder)
                write_json(file_of(arm, repeat, load), {"format": FORMAT, **measured})

    arms = ["server"] if serve.url else all_arms(settings)
    failures: dict[str, str] = {}
    for repeat, arm in schedule(arms, serve.repeats):
        missing = [load for load in loads if not file_of(arm, repeat, load).exists()]
        if missing and arm not in failures:
            print(f"repeat {repeat + 1} of {serve.repeats}: {arm}")
            try:
                measure_arm(arm, repeat, missing)
            except DDTreeError as error:  # such as MTP on a checkpoint without its weights
                failures[arm] = str(error)
                print(f"{arm} failed: {error}")

    rows = []
    for load in loads:
        files = {arm: [file_of(arm, repeat, load) for repeat in range(serve.repeats)] for arm in arms}
        rows += summarise(load, {arm: [_read(file) for file in files[arm] if file.exists()] for arm in arms})
    _report(folder, rows, failures, serve.url)


def schedule(arms: Sequence[str], repeats: int) -> list[tuple[int, str]]:
    """Each repeat runs every arm, starting one further on, so that drift favours none."""
    return [(r, arms[(r + i) % len(arms)]) for r in range(repeats) for i in range(len(arms))]


def summarise(load: ServerLoad, results: Mapping[str, Sequence[Measured]]) -> list[dict[str, Any]]:
    """A row for each arm that has results at this load. Plain decoding counts as a chain of no tokens."""
    rows = {arm: _row(arm, load, runs) for arm, runs in results.items() if runs}
    if any(map(is_stock_chain, rows)):
        chains = [row for arm, row in rows.items() if arm == "plain" or is_stock_chain(arm)]
        best = max(chains, key=lambda row: row["tokens/s"]["value"])
        for arm, row in rows.items():
            ratios = [run.output_throughput / best["tokens/s"]["value"] for run in results[arm]]
            row |= {"over best chain": spread(ratios), "best chain": best["arm"]}
    return list(rows.values())


def _row(arm: str, load: ServerLoad, runs: Sequence[Measured]) -> dict[str, Any]:
    lengths = [1.0 if arm == "plain" else run.spec_decode_acceptance_length for run in runs]
    columns: dict[str, Any] = {
        "running": [run.running for run in runs],
        "tokens/s": [run.output_throughput for run in runs],
        "first token ms": [run.median_ttft_ms for run in runs],
        "accept length": lengths,
        "round ms": [length and length * run.mean_tpot_ms for length, run in zip(lengths, runs, strict=True)],
    }
    unknown = dict.fromkeys(("value", "low", "high"))
    spreads = {name: unknown if None in values else spread(values) for name, values in columns.items()}
    return {"arm": arm, **vars(load), "runs": len(runs), **spreads}


def _read(file: Path) -> Measured:
    stored = read_json(file)
    check_format(file, stored.get("format", 1), FORMAT)  # Version 0.1.0 wrote no number here.
    try:
        return Measured.model_validate(stored)
    except ValidationError as error:
        raise damaged(file, f"it has no usable {error.errors()[0]['loc'][0]}") from None


def _report(folder: Path, rows: list[dict[str, Any]], failures: dict[str, str], url: str | None) -> None:
    """Save and print the table. `url` is a server that ran elsewhere."""
    hardware = f"not known for {url}; the client had {_hardware()}" if url else _hardware()
    versions = environment() | {"vllm": installed_vllm()}
    about = {"hardware": hardware, "versions": versions, "failures": failures}
    write_json(folder / "serve_bench.json", {"format": FORMAT, **about, "rows": rows})
    if not rows:
        raise DDTreeError(f"nothing was measured: {next(iter(failures.values()))}")
    write_text(folder / "serve_bench.csv", Table(rows).csv())
    print(f"\nMedians, with the lowest and highest run. Hardware: {hardware}. vLLM {installed_vllm()}.")
    print(Table(rows).text(), *(f"{arm} failed: {cause}" for arm, cause in failures.items()), sep="\n")
    if any(map(is_stock_chain, failures)):
        print("The best chain is only the best of those that ran.")
    print(f"Results are in {folder}")


def _hardware() -> str:
    """The CPU and the GPUs. It asks nvidia-smi, since a CUDA context would take memory from the server."""
    parts = [f"{os.cpu_count()} {platform.machine()} CPU cores"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        parts += answer.stdout.splitlines() if answer.returncode == 0 else []
    return "; ".join(parts)
