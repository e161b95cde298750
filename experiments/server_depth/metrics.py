"""Reading speculation counters from a vLLM server's /metrics page or its log."""

import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import accumulate, takewhile
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from ddtree.errors import DDTreeError
from ddtree.serving import series

ROUNDS = "vllm:spec_decode_num_drafts_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
VERIFIED = "vllm:spec_decode_num_verified_tokens_per_pos_total"
LABELS = {ROUNDS: (), ACCEPTED: ("position",), VERIFIED: ("position",)}
LABELS |= {each.name: each.labels for each in series.SERIES}
MAX_BYTES = 2**26  # of a page from an address
UNNAMED = "server"
NEARLY_ALL = 0.98  # A position is judged if this share of rounds drafted it.

LOG_ROUNDING = 0.0005  # of a share
LOG_START = re.compile(r"Initializing a V1 LLM engine(?:.*?served_model_name=([^,\s]+))?")
LOG_TREES = re.compile(r"tree of .* nodes, at most|ddtree gave .* tokens a round")
LOG_WINDOW = re.compile(
    r"Accepted: (\d+) tokens, Drafted: (\d+) tokens,(?: Verified: (\d+) tokens,)? "
    r"Per-position acceptance rate: (\d\.\d+(?:, \d\.\d+)*)"
)

Samples = Counter[tuple[str, ...]]  # by model, metric and the values of its own labels


@dataclass(frozen=True)
class Counters:
    """Of one model."""

    rounds: int
    reached: list[int]  # Item d - 1 counts the rounds that accepted at least d drafted tokens.
    drafted: int  # the depths that nearly all rounds drafted; a draft that ends early looks like a rejection
    says_trees: bool = False
    # Only ddtree's own series give the rest.
    chain: list[int] = field(default_factory=list)  # as `reached`, for the drafter's chain in the same rounds
    steps: dict[int, int] = field(default_factory=dict)  # by size
    fallbacks: dict[str, int] = field(default_factory=dict)  # by cause
    served: list[dict[str, str]] = field(default_factory=list)

    def survival(self, reached: list[int]) -> list[float]:
        """Counts as shares. On a page that is read while the server counts, a depth can run ahead."""
        return [count / self.rounds for count in accumulate(reached, min, initial=self.rounds)][1:]


def read_samples(source: str) -> Samples:
    """From an address, or a file with a page or a log. A log is read a line at a time."""
    shown = source
    try:
        address = urlsplit(source)
        if address.scheme not in ("http", "https"):
            with Path(source).expanduser().open(encoding="utf-8-sig", errors="replace") as lines:
                return parse(lines)
        if "@" in address.netloc:
            shown = "that address"
            raise ValueError("it holds a password; save the page with curl, and pass the file")
        address = address._replace(path=address.path.rstrip("/").removesuffix("/v1") or "/metrics")
        shown = address._replace(query="").geturl()
        with urlopen(address.geturl(), timeout=10) as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES >> 20} MiB")
        return parse(io.StringIO(content.decode(errors="replace")))
    except DDTreeError:
        raise
    except (OSError, ValueError, HTTPException) as error:
        raise DDTreeError(f"can't read metrics from {shown}: {error}") from error


def parse(lines: Iterable[str]) -> Samples:
    """The counters in the lines of a page or a log."""
    page, log = [], []
    for line in lines:
        if line.startswith(tuple(LABELS)):
            page.append(line)
        elif match := LOG_WINDOW.search(line) or LOG_START.search(line) or LOG_TREES.search(line):
            log.append(match)
    samples = _parse_page("".join(page)) or _parse_log(log)
    if not any(key[1] in (ACCEPTED, series.ROUNDS.name) for key in samples):
        raise DDTreeError(
            f'there is no {ACCEPTED}, and no log line with "Per-position acceptance rate" since the last '
            "start; is it vLLM, started with --speculative-config? For another engine, set server.survival"
        )
    return samples


def _parse_page(text: str) -> Samples:
    """A model's engines are added up."""
    samples = Samples()
    try:
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                if name in LABELS:
                    key = labels.get("model_name", UNNAMED), name, *(labels[each] for each in LABELS[name])
                    samples[key] += int(value)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise DDTreeError(f"the server's speculation metrics are malformed: {error!r}") from error
    return samples


def _parse_log(matches: Iterable[re.Match[str]]) -> Samples:
    """Adds up the windows of the log's last start, as the page would."""
    model, samples = UNNAMED, Samples()
    for match in matches:
        if match.re is LOG_START:
            model, samples = match[1] or UNNAMED, Samples()
        elif match.re is LOG_TREES:
            samples[model, series.INFO.name] = 1
        else:
            accepted, drafted = int(match[1]), int(match[3] or match[2])
            shares = [float(share) for share in match[4].split(",")]
            rounds = _window_rounds(accepted, drafted, shares)
            samples[model, ROUNDS] += rounds
            for position, share in enumerate(shares):
                samples[model, ACCEPTED, str(position)] += round(share * rounds)
                # It doesn't say which drafts were short, so any position may be one that they lack.
                samples[model, VERIFIED, str(position)] += round(drafted / len(shares))
    return samples


def _window_rounds(accepted: int, drafted: int, shares: list[float]) -> int:
    """A log doesn't give them. Small shares have few digits, so the drafts count wherever they were whole."""
    rounds = drafted / len(shares)
    were_whole = abs(accepted - rounds * sum(shares)) <= LOG_ROUNDING * drafted
    return round(rounds if were_whole or not any(shares) else accepted / sum(shares))


def by_model(samples: Samples) -> dict[str, Counters]:
    """Of the models that have run a round."""
    models = {model: _counters(samples, model) for model in dict.fromkeys(key[0] for key in samples)}
    return {model: counters for model, counters in models.items() if counters.rounds}


def _counters(samples: Samples, model: str) -> Counters:
    def labelled(metric: str) -> dict[tuple[str, ...], int]:
        return {key[2:]: count for key, count in samples.items() if key[:2] == (model, metric)}

    def in_order(metric: str, first: int) -> list[int]:
        return [samples[model, metric, str(first + index)] for index in range(len(labelled(metric)))]

    if chain := in_order(series.CHAIN_ACCEPTED.name, 1):
        return Counters(
            rounds=samples[model, series.ROUNDS.name],
            reached=in_order(series.ACCEPTED.name, 1),
            drafted=len(chain),
            says_trees=True,
            chain=chain,
            steps={
                int(size): n for (size,), n in labelled(series.STEPS.name).items() if n and size.isdecimal()
            },
            fallbacks={cause: n for (cause,), n in labelled(series.FALLBACKS.name).items() if n},
            served=[dict(zip(series.INFO.labels, key, strict=True)) for key in labelled(series.INFO.name)],
        )
    rounds = samples[model, ROUNDS]
    reached = in_order(ACCEPTED, 0)
    verified = in_order(VERIFIED, 0)
    drafted = (
        list(takewhile(lambda count: count >= NEARLY_ALL * rounds, verified)) if any(verified) else reached
    )
    return Counters(rounds, reached, len(drafted), says_trees=bool(labelled(series.INFO.name)))
