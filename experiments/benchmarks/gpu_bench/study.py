"""`+experiment=gpu_bench`: runs the parts in turn, and keeps whatever each one finds."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.report.tables import Table
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import environment
from ddtree.files import write_json
from ddtree.hub import read_json
from ddtree.target.load import resolve_device, resolve_dtype

from . import kernels
from .part import BenchSection, Row, first_line
from .rounds import rounds

Part = Callable[[BenchSection, torch.device, torch.dtype], Iterator[Row]]

# The goals for an H100 or H200, with one request: a column, its row's sampling, and the limit.
GOAL_MODEL = "qwen36_27b"
GOALS = (
    ("ddtree / chain", "greedy", "at most", 1.05),
    ("ddtree / chain", "qwen", "at most", 1.05),
    ("adaptive / chain", "greedy", "at most", 1.10),
    ("adaptive / chain", "qwen", "at most", 1.10),
    ("share of peak bandwidth", "greedy", "at least", 0.8),
    ("prefill, tokens/s", None, "at least", 8000),
)


class GpuBenchSettings(Settings):
    bench: BenchSection


def run(settings: GpuBenchSettings, folder: Path) -> None:
    bench = settings.bench
    device = resolve_device(settings.target.device)
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise DDTreeError("gpu_bench needs a CUDA GPU, and torch sees none")
    dtype = resolve_dtype(settings.target.dtype, device)
    file = folder / "gpu_bench.json"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
    about = {"device": name, "dtype": str(dtype), "environment": environment(), "nodes": bench.nodes}
    write_json(file, {"format": RESULT_FORMAT, **about, "repeats": bench.repeats, "parts": {}})

    parts: dict[str, Part] = {"check": kernels.check, "attention": kernels.attention}
    parts |= {model: partial(rounds, model) for model, spec in bench.models.items() if spec}
    deadline = time.monotonic() + bench.seconds
    for title, part in parts.items():
        given = title, part, bench, device, dtype, file
        if device.type != "cuda":
            _run_part(*given)
        elif fault := _in_own_process(given, deadline - time.monotonic()):
            _add(file, title, {"failure": fault})
        print(f"\n{title}\n{Table(read_json(file)['parts'].get(title, [])).text()}", flush=True)
    result = read_json(file)
    result["goals"] = list(against_goals(result["parts"].get(GOAL_MODEL, [])))
    write_json(file, result)
    print(f"Goals for an H100 or H200, at the shapes of {GOAL_MODEL}\n{Table(result['goals']).text()}")
    failed = [
        title
        for title, rows in result["parts"].items()
        if any("failure" in row or row.get("ok") is False for row in rows)
    ]
    print(f"Results are in {file}")
    if failed:
        raise DDTreeError(f"these parts failed, and the others are saved: {', '.join(failed)}")


def against_goals(rows: Sequence[Row]) -> Iterator[Row]:
    """A row for each goal, from the rows of that model. `met` is None where nothing was measured."""
    alone = [row for row in rows if row.get("requests", 1) == 1]
    for column, sampling, side, limit in GOALS:
        cell = next((row[column] for row in alone if column in row and row.get("sampling") == sampling), None)
        measured = cell["value"] if isinstance(cell, dict) else cell
        goal = {"figure": column, "sampling": sampling, "goal": f"{side} {limit:g}", "measured": measured}
        yield goal | {"met": measured and (measured <= limit if side == "at most" else measured >= limit)}


def _in_own_process(given: tuple[Any, ...], seconds: float) -> str | None:
    """A bad memory access ruins a process's CUDA context, and its exit frees a model's memory for certain."""
    process = multiprocessing.get_context("spawn").Process(target=_run_part, args=given)
    process.start()
    process.join(max(seconds, 0))
    if process.is_alive():
        process.kill()
        process.join()
        return "ran out of time; raise bench.seconds"
    return f"exit code {process.exitcode}" if process.exitcode else None


def _run_part(
    title: str, part: Part, bench: BenchSection, device: torch.device, dtype: torch.dtype, file: Path
) -> None:
    try:
        if device.index is not None:
            torch.cuda.set_device(device)
        with torch.no_grad():
            for row in part(bench, device, dtype):
                _add(file, title, row)
    except Exception as error:  # The other parts still run.
        _add(file, title, {"failure": first_line(error)})


def _add(file: Path, title: str, row: Row) -> None:
    result = read_json(file)
    result["parts"].setdefault(title, []).append(row)
    write_json(file, result)
