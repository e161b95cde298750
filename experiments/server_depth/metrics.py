"""Reading the speculation counters on a vLLM server's /metrics page."""

from collections import Counter
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from ddtree.errors import DDTreeError

ROUNDS = "vllm:spec_decode_num_drafts_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
VERIFIED = "vllm:spec_decode_num_verified_tokens_per_pos_total"
MAX_BYTES = 2**26

Samples = Counter[tuple[str, str, int]]  # by model, metric and position


@dataclass(frozen=True)
class Counters:
    """Of one model. The lists are by draft position."""

    rounds: int
    accepted: list[int]
    verified: list[int]  # all 0 if the server doesn't count them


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


def parse(text: str) -> Samples:
    """A model's engines are added up."""
    samples = Samples()
    lines = "\n".join(line for line in text.splitlines() if line.startswith((ROUNDS, ACCEPTED, VERIFIED)))
    try:
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                position = 0 if sample.name == ROUNDS else int(sample.labels["position"])
                samples[sample.labels.get("model_name", "server"), sample.name, position] += int(sample.value)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise DDTreeError(f"the server's speculation metrics are malformed: {error!r}") from error
    if not any(metric == ACCEPTED for _, metric, _ in samples):
        raise DDTreeError(f"the metrics have no {ACCEPTED}; is it vLLM, started with --speculative-config?")
    return samples


def by_model(samples: Samples) -> dict[str, Counters]:
    """Of the models that have run a round."""
    found = {}
    for (model, metric, _), rounds in samples.items():
        if metric == ROUNDS and rounds:
            positions = range(sum(key[:2] == (model, ACCEPTED) for key in samples))
            accepted = [samples[model, ACCEPTED, position] for position in positions]
            verified = [samples[model, VERIFIED, position] for position in positions]
            found[model] = Counters(rounds, accepted, verified)
    return found
