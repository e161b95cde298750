"""What trees need of the engine's config: their worker, their scheduler, their graphs and their metrics."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.config import ParallelConfig, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.metrics.loggers import StatLoggerManager

from ddtree.errors import DDTreeError

from .. import METHOD
from ..metrics import SeriesLogger
from ..seam import wrap
from .arguments import judged_by_one_draft
from .capture import note_capture_settings

WORKER = "ddtree.serving.runner.TreeWorker"
SCHEDULER = "ddtree.serving.scheduling.scheduler.TreeScheduler"
ASYNC_SCHEDULER = "ddtree.serving.scheduling.scheduler.AsyncTreeScheduler"


def serves_trees(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.custom_method == METHOD


def choose_worker(parallel: ParallelConfig) -> None:
    """vLLM's own worker would verify the tree as a chain."""
    if parallel.worker_cls in ("auto", "vllm.v1.worker.gpu_worker.Worker", WORKER):
        parallel.worker_cls = WORKER
    elif not issubclass(resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(WORKER)):
        raise DDTreeError(f"ddtree needs its own worker: drop --worker-cls, or name a subclass of {WORKER}")


@cache
def extend_engine_config() -> None:
    """From now on, this process adapts each engine's config that asks for trees."""
    wrap(VllmConfig, "__post_init__", _resolve)
    wrap(StatLoggerManager, "__init__", _add_series)


def _add_series(start: Callable[..., None], manager: object, vllm_config: VllmConfig, **given: Any) -> None:
    if serves_trees(vllm_config):
        given["custom_stat_loggers"] = [SeriesLogger, *(given.get("custom_stat_loggers") or ())]
    start(manager, vllm_config, **given)


def _resolve(resolve: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    if not serves_trees(config):
        return resolve(config)
    note_capture_settings(config)
    with judged_by_one_draft(config):
        resolve(config)
    # vLLM's own scheduler would neither size the trees nor tell which of a grammar's masks are right.
    scheduler = config.scheduler_config
    if scheduler.scheduler_cls in (None, SCHEDULER, ASYNC_SCHEDULER):
        scheduler.scheduler_cls = ASYNC_SCHEDULER if scheduler.async_scheduling else SCHEDULER
    else:
        from ..scheduling.scheduler import with_trees  # The front end otherwise needs no scheduler.

        scheduler.scheduler_cls = with_trees(scheduler.get_scheduler_cls())
