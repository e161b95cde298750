"""What trees need of the engine's config: their worker, their scheduler, their graphs and their metrics."""

from functools import cache, wraps

from vllm.config import ParallelConfig, SchedulerConfig, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from ddtree.errors import DDTreeError

from .. import METHOD
from ..metrics import add_series
from ..seam import patch
from .capture import note_capture_settings
from .lora import judged_by_one_draft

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
    resolve = VllmConfig.__post_init__

    @wraps(resolve)
    def resolve_with_trees(config: VllmConfig) -> None:
        if not serves_trees(config):
            resolve(config)
            return
        note_capture_settings(config)
        with judged_by_one_draft(config):
            resolve(config)
        _choose_scheduler(config.scheduler_config)

    patch(VllmConfig, "__post_init__", resolve_with_trees)
    add_series(serves_trees)


def _choose_scheduler(scheduler: SchedulerConfig) -> None:
    """vLLM's own scheduler would neither size the trees nor tell which of a grammar's masks are right."""
    if scheduler.scheduler_cls in (None, SCHEDULER, ASYNC_SCHEDULER):
        scheduler.scheduler_cls = ASYNC_SCHEDULER if scheduler.async_scheduling else SCHEDULER
    else:
        from ..scheduling.scheduler import with_trees  # The front end otherwise needs no scheduler.

        scheduler.scheduler_cls = with_trees(scheduler.get_scheduler_cls())
