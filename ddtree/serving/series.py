"""The `ddtree:*` series on a server's /metrics page. This module imports neither vLLM nor torch.

The plugin writes them; `server_depth` and the Grafana dashboard read them. Besides its own labels, each has
vLLM's `model_name` and `engine`.
"""

from dataclasses import dataclass

ENGINE_LABELS = ("model_name", "engine")


@dataclass(frozen=True)
class Series:
    name: str  # as it stands on the page; a counter's ends in _total, and any other is a gauge
    meaning: str
    labels: tuple[str, ...] = ()


# These three count the same rounds. A depth counts from 1, and each is on the page from the start, at 0.
ROUNDS = Series("ddtree:rounds_total", "Rounds: one request's verification of one draft.")
ACCEPTED = Series(
    "ddtree:accepted_total", "Rounds that accepted at least this many drafted tokens.", ("depth",)
)
CHAIN_ACCEPTED = Series(
    "ddtree:chain_accepted_total",
    "Rounds in which the drafter's first choices, through its whole block, matched at least this many of the "
    "request's next tokens, whatever the tree held.",
    ("depth",),
)
STEPS = Series(
    "ddtree:steps_total",
    "Decoding steps, by the drafted nodes of a request. Size 0 is a plain step.",
    ("size",),
)
FALLBACKS = Series(
    "ddtree:fallbacks_total", "Times that less than the configured tree was served, by cause.", ("cause",)
)
INFO = Series("ddtree:info", "What is served. Its value is always 1.", ("tree", "budget", "head", "kernels"))

SERIES = (ROUNDS, ACCEPTED, CHAIN_ACCEPTED, STEPS, FALLBACKS, INFO)
