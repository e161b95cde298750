"""Serving speed: start vLLM for each method in turn, and drive it with `vllm bench serve`."""

import json
import os
import platform
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import ProxyHandler, build_opener

from ddtree.analysis.report.tables import Table
from ddtree.errors import DDTreeError
from ddtree.experiments.data import load_examples
from ddtree.experiments.harness.setup import load_encoder
from ddtree.experiments.harness.store import environment, open_run
from ddtree.files import write_json, write_text
from ddtree.hub import locate, read_json
from ddtree.sampling import continuation_settings

from .settings import ServeBenchSettings

FORMAT = 1
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
OWN_FLAGS = ("--host", "--port", "--speculative-config")
Runs = dict[tuple[str, int], list[dict[str, Any]]]  # results of `vllm bench serve`, by arm and concurrency


def run(settings: ServeBenchSettings, folder: Path) -> None:
    url, levels = settings.serve.url, settings.serve.concurrency
    commands = {"server": []} if url else {arm: serve_command(settings, arm) for arm in settings.serve.arms}
    versions = environment() | {"vllm": _vllm_version()}
    prompts = _prompt_file(settings, max(levels))
    open_run(folder, settings)
    write_text(folder / "prompts.jsonl", prompts)

    runs: Runs = {(arm, level): [] for level in levels for arm in commands}
    failures: dict[str, str] = {}
    for repeat, arm in schedule(list(commands), settings.serve.repeats):
        files = {level: folder / "results" / arm / f"{repeat}-{level}.json" for level in levels}
        missing = {level: file for level, file in files.items() if not file.exists()}
        if missing and arm not in failures:
            print(f"repeat {repeat + 1} of {settings.serve.repeats}: {arm}")
            log = folder / f"{arm}.log"
            try:
                with (
                    nullcontext(url)
                    if url
                    else server(commands[arm], log, settings.serve.start_timeout) as base
                ):
                    for level, file in missing.items():
                        write_json(file, _bench(settings, folder, base, level))
            except DDTreeError as error:  # such as MTP on a checkpoint without its weights
                failures[arm] = str(error)
                print(f"{arm} failed: {error}")
        for level, file in files.items():
            runs[arm, level] += [read_json(file)] if file.exists() else []

    table = Table(summarise(runs))
    machine = f"not known for {url}; the client had {_hardware()}" if url else _hardware()
    about = {"hardware": machine, "versions": versions, "failures": failures}
    write_json(folder / "serve_bench.json", {"format": FORMAT, **about, "rows": table.rows})
    if not table.rows:
        raise DDTreeError(f"nothing was measured: {next(iter(failures.values()))}")
    write_text(folder / "serve_bench.csv", table.csv())
    print(f"\nMedians, with the lowest and highest run. Hardware: {machine}. vLLM {versions['vllm']}.")
    print(table.text(), *(f"{arm} failed: {cause}" for arm, cause in failures.items()), sep="\n")
    print(f"Results are in {folder}")


def serve_command(settings: ServeBenchSettings, arm: str) -> list[str]:
    """Without the address."""
    extra = settings.serve.words
    if taken := [word for word in extra if word.partition("=")[0].replace("_", "-") in OWN_FLAGS]:
        raise DDTreeError(f"serve.args may not hold {taken[0]}, which the benchmark sets")
    command = [*VLLM, "serve", str(settings.target.path), *extra]
    if arm == "plain":
        return command
    if arm == "ddtree":
        options = {"tree": settings.tree.name, "width": settings.tree.width, "head": settings.drafter.head}
        options = {
            k: v for k, v in (options | {"block_size": settings.drafter.block_size}).items() if v is not None
        }
        keys = {"method": arm, "num_speculative_tokens": settings.tree.budget, "speculator_options": options}
    elif named := re.fullmatch(r"(\w+)-([1-9]\d*)", str(arm)):
        keys = {"method": named[1], "num_speculative_tokens": int(named[2])}
    else:
        raise DDTreeError(f"unknown arm {arm!r}: use plain, ddtree, or METHOD-TOKENS such as dflash-15")
    if keys["method"] not in ("mtp", "ngram", "ngram_gpu", "suffix"):
        path = str(settings.drafter.path)
        keys["model"] = str(locate(path)) if path.startswith("shipped:") else path
    return [*command, "--speculative-config", json.dumps(keys | settings.serve.speculation)]


def schedule(arms: list[str], repeats: int) -> list[tuple[int, str]]:
    """Each repeat runs every arm, starting one further on, so that drift favours none."""
    return [(r, arms[(r + i) % len(arms)]) for r in range(repeats) for i in range(len(arms))]


def summarise(runs: Runs) -> list[dict[str, Any]]:
    rows = []
    for (arm, level), results in runs.items():
        if not results:
            continue
        # Only vLLM's counters give an accept length.
        lengths = [r.get("spec_decode_acceptance_length", 1.0 if arm == "plain" else None) for r in results]
        columns = {
            "tokens/s": [r["output_throughput"] for r in results],
            "first token ms": [r["median_ttft_ms"] for r in results],
            "accept length": lengths,
            "round ms": [n and n * r["mean_tpot_ms"] for n, r in zip(lengths, results, strict=True)],
        }
        spreads = {name: _spread(values) for name, values in columns.items()}
        rows.append({"arm": arm, "concurrency": level, "runs": len(results), **spreads})
    return rows


def _spread(values: list[Any]) -> dict[str, float | None]:
    if None in values:
        return dict.fromkeys(("value", "low", "high"))
    return {"value": median(values), "low": min(values), "high": max(values)}


@contextmanager
def server(command: list[str], log: Path, timeout: float) -> Iterator[str]:
    """Run `vllm serve` on a free loopback port, and give its address once it answers."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be stopped with it
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout
        while not _is_healthy(url):
            if process.poll() is not None:
                raise DDTreeError(f"vllm serve ended with {_first_error(log)}")
            if time.monotonic() > deadline:
                raise DDTreeError(f"vllm serve was not ready in serve.start_timeout={timeout} s; see {log}")
            time.sleep(0.5)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(url: str) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def _bench(settings: ServeBenchSettings, folder: Path, url: str, level: int) -> dict[str, Any]:
    body = {
        key: value for key, value in continuation_settings(settings.sampling).items() if value is not None
    }
    body["top_k"] = body["top_k"] or -1  # both servers read this as no limit
    # The prompts already hold their template, and a new salt keeps earlier runs out of the prefix cache.
    body |= {"add_special_tokens": False, "cache_salt": secrets.token_hex(8)}
    result, log = folder / "bench.json", folder / "bench.log"
    options = {
        "base-url": url,
        "tokenizer": settings.target.path,
        "dataset-name": "custom",
        "dataset-path": folder / "prompts.jsonl",
        "num-prompts": len((folder / "prompts.jsonl").read_text("utf-8").splitlines()),
        "custom-output-len": body.pop("max_tokens"),
        "max-concurrency": level,
        "num-warmups": level,
        "extra-body": json.dumps(body),
        "result-filename": result,
    }
    flags = ["--skip-chat-template", "--disable-shuffle", "--disable-tqdm", "--save-result"]
    result.unlink(missing_ok=True)
    with log.open("w") as output:
        command = [*VLLM, "bench", "serve", *flags, *(f"--{key}={value}" for key, value in options.items())]
        subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=False)
    if not result.exists():
        raise DDTreeError(f"vllm bench serve ended with {_first_error(log)}")
    measured = read_json(result)
    result.unlink()
    if measured["failed"]:
        raise DDTreeError(f"{measured['failed']} requests failed at concurrency {level}; see {log}")
    return measured


def _prompt_file(settings: ServeBenchSettings, least: int) -> str:
    examples = load_examples(settings.data)
    if len(examples) < least:
        raise DDTreeError(
            f"concurrency {least} needs at least as many prompts, and there are {len(examples)}"
        )
    encoder = load_encoder(settings)
    texts = (encoder.tokenizer.decode(encoder.request(example).ids) for example in examples)
    return "".join(json.dumps({"prompt": text}) + "\n" for text in texts)


def _first_error(log: Path) -> str:
    """The first error is the cause; vLLM's later ones only report that a process died."""
    found = re.search(r"\w*(Error|error): .*", log.read_text("utf-8", "replace"))
    return f"{found[0][:300] if found else 'no message'}; see {log}"


def _vllm_version() -> str:
    try:
        return version("vllm")
    except PackageNotFoundError:
        raise DDTreeError('serve_bench needs vLLM: pip install ".[vllm]"') from None


def _hardware() -> str:
    """Through nvidia-smi, since a CUDA context here would take memory from the server."""
    found = [f"{os.cpu_count()} {platform.machine()} CPU cores"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        found += answer.stdout.splitlines() if answer.returncode == 0 else []
    return "; ".join(found)
