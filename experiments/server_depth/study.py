"""Acceptance versus depth from the counters of a vLLM server."""

import time
from collections import Counter
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families
from pydantic import Field

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Section
from ddtree.experiments.harness.settings import Settings
from ddtree.files import write_json

from .report import server_report

ROUNDS = "vllm:spec_decode_num_drafts_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
MAX_BYTES = 2**26
Counts = Counter[tuple[str, int]]  # by model and depth: the rounds that got there; depth 0 is all of them


class ServerSection(Section):
    metrics: str | None = None
    seconds: float = Field(0, ge=0)


class ServerDepthSettings(Settings):
    server: ServerSection = ServerSection()


def run(settings: ServerDepthSettings, folder: Path) -> None:
    source, seconds = settings.server.metrics, settings.server.seconds
    if source is None:
        raise DDTreeError("set server.metrics to the server's address, such as http://127.0.0.1:8000")
    counts = parse(fetch(source))
    if seconds:
        time.sleep(seconds)
        before, counts = counts, parse(fetch(source))
        counts.subtract(before)
        if min(counts.values()) < 0:
            raise DDTreeError("the server's counters went down, so it was restarted; try again")
    arms = {model: _arm(counts, model) for (model, depth), count in counts.items() if count and not depth}
    if not arms:
        raise DDTreeError("the server has run no speculative round in that time; send it some requests")
    result = {"format": RESULT_FORMAT, "arms": arms}
    write_json(folder / "server.json", result)
    report = server_report(result)
    report.write(folder)
    print(*(section.table.text() for section in report.sections if section.table), sep="\n")
    print(f"Results are in {folder}")


def fetch(source: str) -> str:
    shown = source
    try:
        address = urlsplit(source)
        if address.scheme not in ("http", "https"):
            stream: Any = Path(source).expanduser().open("rb")
        elif "@" in address.netloc:
            shown = "that address"
            raise ValueError("it holds a password; save the page with curl, and pass the file")
        else:
            address = address._replace(path=address.path.rstrip("/").removesuffix("/v1") or "/metrics")
            shown = address._replace(query="").geturl()
            stream = urlopen(address.geturl(), timeout=10)
        with stream:
            content: bytes = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES >> 20} MiB")
        return content.decode("utf-8-sig")
    except (OSError, ValueError, HTTPException) as error:
        raise DDTreeError(f"can't read metrics from {shown}: {error}") from error


def parse(text: str) -> Counts:
    """A model's engines are added up."""
    counts = Counts()
    lines = "\n".join(line for line in text.splitlines() if line.startswith((ROUNDS, ACCEPTED)))
    try:
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                depth = int(sample.labels["position"]) + 1 if sample.name == ACCEPTED else 0
                counts[sample.labels.get("model_name", "server"), depth] += int(sample.value)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise DDTreeError(f"the server's speculation metrics are malformed: {error!r}") from error
    if not any(depth for _, depth in counts):
        raise DDTreeError(f"the metrics have no {ACCEPTED}; is it vLLM, started with --speculative-config?")
    return counts


def _arm(counts: Counts, model: str) -> dict[str, Any]:
    """A tree's counters go up to its budget, far past its depth, so one empty depth is kept and no more."""
    rounds, *reached = (counts[model, d] for d in range(1 + sum(m == model and d > 0 for m, d in counts)))
    survival = [count / rounds for count in reached[: sum(map(bool, reached)) + 1]]
    return {"rounds": rounds, "accept_length": 1 + sum(survival), "survival": survival}
