"""Serving speed: start vLLM for each method in turn, and drive it with `vllm bench serve`."""

import json
import secrets
import subprocess
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, ValidationError

from ddtree.analysis.statistics import spread
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.turns import Workload
from ddtree.files import check_format, damaged, write_json, write_text
from ddtree.hub import locate, read_json
from ddtree.sampling import continuation_settings
from ddtree.serving.flags import speculative_config

from .arms import FORMAT, engine_flags, report, run_in_turn, split_arm
from .server import VLLM, first_error, server, vllm_version, watch_running
from .settings import ServeBenchSettings

RESERVED_FLAGS = ("--host", "--port", "--speculative-config")
WITHOUT_DRAFTER = ("mtp", "ngram", "ngram_gpu", "suffix")
SPARE_TOKENS = 128  # past the longest text, so that the length limit cuts no draft


class Measured(BaseModel):
    """What the table needs from a result of `vllm bench serve`, which is stored whole."""

    output_throughput: float
    median_ttft_ms: float
    mean_tpot_ms: float
    spec_decode_acceptance_length: float | None = None  # Only vLLM's counters give one.
    running: float | None = None  # the median reading of `watch_running`


def run(settings: ServeBenchSettings, folder: Path) -> None:
    serve = settings.serve
    arms = ["server"] if serve.url else serve.arms
    for arm in serve.arms:  # A bad arm is refused before anything is fetched.
        serve_command(settings, arm, longest_prompt=0)
    vllm_version()
    prompts, longest_prompt = _load_prompts(settings)
    open_run(folder, settings)
    write_text(folder / "prompts.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in prompts))

    def measure(arm: str, files: dict[int, Path]) -> None:
        if serve.url:
            serving: Any = nullcontext(serve.url)
        else:
            command = serve_command(settings, arm, longest_prompt)
            serving = server(command, folder / f"{arm}.log", serve.start_timeout)
        with serving as url:
            for level, file in files.items():
                write_json(file, {"format": FORMAT, **_bench(settings, folder, url, level, len(prompts))})

    runs = run_in_turn(arms, serve, folder, measure, _read_result)
    report(folder / "serve_bench.json", summarise(runs.results), runs.failures, serve.url)


def serve_command(settings: ServeBenchSettings, arm: str, longest_prompt: int) -> list[str]:
    """Without the address. With vLLM's own limits, a hybrid's speculative states outgrow an 80 GB card."""
    limits = {
        "--max-num-seqs": max(settings.serve.concurrency),
        "--max-model-len": longest_prompt + settings.sampling.max_tokens + SPARE_TOKENS,
    }
    command = [*VLLM, "serve", settings.target.path, *engine_flags(settings.serve, limits, RESERVED_FLAGS)]
    if settings.target.revision:
        command += ["--revision", settings.target.revision]
    if arm == "plain":
        return command
    keys = _speculation(settings, arm) | settings.serve.speculation
    return [*command, "--speculative-config", json.dumps(keys)]


def summarise(results: dict[tuple[str, int], list[Measured]]) -> list[dict[str, Any]]:
    rows = []
    for (arm, level), runs in results.items():
        if not runs:
            continue
        lengths = [1.0 if arm == "plain" else run.spec_decode_acceptance_length for run in runs]
        columns = {
            "running": [run.running for run in runs],
            "tokens/s": [run.output_throughput for run in runs],
            "first token ms": [run.median_ttft_ms for run in runs],
            "accept length": lengths,
            "round ms": [
                length and length * run.mean_tpot_ms for length, run in zip(lengths, runs, strict=True)
            ],
        }
        spreads = {name: _spread_if_known(values) for name, values in columns.items()}
        rows.append({"arm": arm, "concurrency": level, "runs": len(runs), **spreads})
    return rows


def _spread_if_known(values: Any) -> Any:
    return dict.fromkeys(("value", "low", "high")) if None in values else spread(values)


def _speculation(settings: ServeBenchSettings, arm: str) -> dict[str, Any]:
    drafter, tree = settings.drafter, settings.tree
    if arm != "ddtree":
        method, tokens = split_arm(arm, others="plain, ddtree")
        if method in WITHOUT_DRAFTER:
            return speculative_config(None, budget=tokens, method=method)
        settings.needed_drafter()
        return speculative_config(drafter.path, drafter.revision, tokens, method)
    settings.needed_drafter()
    return speculative_config(
        drafter.path,
        drafter.revision,
        tree.budget,
        tree=tree.name,
        width=tree.width,
        head=drafter.head,
        block_size=drafter.block_size,
        shortlist=drafter.shortlist,
    )


def _load_prompts(settings: ServeBenchSettings) -> tuple[list[str], int]:
    """The rendered prompts, and how many tokens the longest has."""
    workload = Workload.read(settings.target.checkpoint, settings.data)
    prompts = [request.ids for request in workload.first]
    level = max(settings.serve.concurrency)
    if len(prompts) < level:
        raise DDTreeError(f"concurrency {level} needs at least as many prompts, and there are {len(prompts)}")
    return [workload.encoder.tokenizer.decode(ids) for ids in prompts], max(map(len, prompts))


def _bench(settings: ServeBenchSettings, folder: Path, url: str, level: int, prompts: int) -> dict[str, Any]:
    sampling = continuation_settings(settings.sampling)
    body = {key: value for key, value in sampling.items() if value is not None}
    body["top_k"] = body["top_k"] or -1  # Both servers read this as no limit.
    # The prompts already hold their template, and a new salt keeps earlier runs out of the prefix cache.
    body |= {"add_special_tokens": False, "cache_salt": secrets.token_hex(8)}
    result = folder / "bench.json"
    log = folder / "bench.log"
    options = {
        "base-url": url,
        "tokenizer": locate(settings.target.checkpoint, ("*.json", "*.jinja", "*.txt", "*.model")),
        "dataset-name": "custom",
        "dataset-path": folder / "prompts.jsonl",
        "num-prompts": prompts,
        "custom-output-len": body.pop("max_tokens"),
        "max-concurrency": level,
        "num-warmups": level,
        "extra-body": json.dumps(body),
        "result-filename": result,
    }
    flags = ["--skip-chat-template", "--disable-shuffle", "--disable-tqdm", "--save-result"]
    command = [*VLLM, "bench", "serve", *flags, *(f"--{key}={value}" for key, value in options.items())]
    result.unlink(missing_ok=True)
    with log.open("w") as output, watch_running(url) as running:
        subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=False)
    if not result.exists():
        raise DDTreeError(f"vllm bench serve ended with {first_error(log)}")
    measured = read_json(result)
    result.unlink()
    if measured["failed"]:
        raise DDTreeError(f"{measured['failed']} requests failed at concurrency {level}; see {log}")
    return measured | {"running": median(running) if running else None}


def _read_result(file: Path) -> Measured:
    stored = read_json(file)
    check_format(file, stored.get("format", 1), FORMAT)  # Version 0.1.0 wrote no number here.
    try:
        return Measured.model_validate(stored)
    except ValidationError as error:
        raise damaged(file, f"it has no usable {error.errors()[0]['loc'][0]}") from None
