"""Carrying the scheduler's counts to the front end, and onto its /metrics page as the `ddtree:*` series.

vLLM's statistics have no field for a plugin. The counts ride in the one mapping of names to numbers that the
front end fills in itself, and are taken out of it before vLLM's own loggers look.
"""

import json
from collections.abc import Mapping
from functools import cache

from prometheus_client import Counter, Gauge
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from .series import ENGINE_LABELS, SERIES

MARK = '["ddtree:'  # how each of our keys begins


def attach(stats: SchedulerStats, increments: Mapping[tuple[str, ...], int]) -> None:
    """Each key is a series' name, and then the values of its labels."""
    stats.waiting_lora_adapters.update({json.dumps(sample): count for sample, count in increments.items()})


class SeriesLogger(StatLoggerBase):
    """vLLM makes one in the front end for each engine."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self.engine_labels = (vllm_config.model_config.served_model_name, str(engine_index))

    def record(self, scheduler_stats: SchedulerStats | None, *others: object, **named: object) -> None:
        carried = scheduler_stats.waiting_lora_adapters if scheduler_stats else {}
        for key in [key for key in carried if key.startswith(MARK)]:
            name, *labels = json.loads(key)
            metric = _metric(name).labels(*self.engine_labels, *labels)
            update = metric.set if isinstance(metric, Gauge) else metric.inc
            update(carried.pop(key))

    def log_engine_initialized(self) -> None:
        """The series appear with the first step, which says what the workers serve."""


@cache
def _metric(name: str) -> Counter | Gauge:
    """Made once, since a process has one registry for all its engines."""
    (series,) = (series for series in SERIES if series.name == name)
    described = name, series.meaning, ENGINE_LABELS + series.labels
    # The mode is for several API servers, which share their metrics.
    return Counter(*described) if name.endswith("_total") else Gauge(*described, multiprocess_mode="max")
