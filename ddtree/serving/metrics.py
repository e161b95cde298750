"""Carrying the scheduler's counts to the front end, and onto its /metrics page as the `ddtree:*` series.

vLLM's statistics have no field for a plugin. The counts ride in the one mapping of names to numbers that the
front end fills in itself, and are taken out of it before vLLM's own loggers look.
"""

import json
from collections import Counter
from collections.abc import Callable
from functools import cache, wraps

import prometheus_client
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase, StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from .seam import patch
from .series import ENGINE_LABELS, SERIES

Sample = tuple[str, ...]  # a series' name, and then the values of its labels
MARK = '["ddtree:'  # how each of our keys begins


def attach(stats: SchedulerStats, increments: Counter[Sample]) -> None:
    stats.waiting_lora_adapters.update({json.dumps(sample): count for sample, count in increments.items()})


class SeriesLogger(StatLoggerBase):
    """vLLM makes one in the front end for each engine."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self.engine_labels = (vllm_config.model_config.served_model_name, str(engine_index))

    def record(self, scheduler_stats: SchedulerStats | None, *others: object, **named: object) -> None:
        carried = scheduler_stats.waiting_lora_adapters if scheduler_stats else {}
        for key in [key for key in carried if key.startswith(MARK)]:
            name, *labels = json.loads(key)
            metric = _metrics()[name].labels(*self.engine_labels, *labels)
            if isinstance(metric, prometheus_client.Gauge):
                metric.set(carried.pop(key))
            else:
                metric.inc(carried.pop(key))

    def log_engine_initialized(self) -> None:
        """The series appear with the first step, which says what the workers serve."""


@cache
def _metrics() -> dict[str, prometheus_client.Counter | prometheus_client.Gauge]:
    """Made once, since a process has one registry for all its engines."""
    metrics: dict[str, prometheus_client.Counter | prometheus_client.Gauge] = {}
    for series in SERIES:
        described = series.name, series.meaning, ENGINE_LABELS + series.labels
        if series.name.endswith("_total"):
            metrics[series.name] = prometheus_client.Counter(*described)
        else:  # The mode is for several API servers, which share their metrics.
            metrics[series.name] = prometheus_client.Gauge(*described, multiprocess_mode="max")
    return metrics


def add_series(serves_trees: Callable[[VllmConfig], bool]) -> None:
    """From now on, each engine of this process that `serves_trees` and logs statistics reports the series."""
    start = StatLoggerManager.__init__

    @wraps(start)
    def start_with_series(manager: StatLoggerManager, vllm_config: VllmConfig, **settings: object) -> None:
        if serves_trees(vllm_config):
            given = settings.get("custom_stat_loggers")
            settings["custom_stat_loggers"] = [SeriesLogger, *(given if isinstance(given, list) else ())]
        start(manager, vllm_config, **settings)

    patch(StatLoggerManager, "__init__", start_with_series)
