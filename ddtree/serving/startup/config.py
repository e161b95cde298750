"""What vLLM's front end, scheduler and workers know about the method."""

from functools import cache, wraps
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead, head_file
from ddtree.errors import DDTreeError
from ddtree.tree import DEFAULT_BUDGET

from .. import METHOD
from ..scheduling.sizing import Ladder
from ..traffic.options import RECORD_OPTIONS, RecordOptions
from .capture import note_capture_settings
from .draft_config import DRAFT_OPTIONS, BlockConfig, read_checkpoint

logger = init_logger(f"vllm.{__name__}")

LONGEST_USUAL_CHAIN = 16
SIZES = ("auto", "fixed")
TREE_OPTIONS = {"tree": None, "size": "auto", "width": None, "head": None, "kernels": "auto"}
OPTIONS = TREE_OPTIONS | DRAFT_OPTIONS | RECORD_OPTIONS

WORKER = "ddtree.serving.runner.TreeWorker"
SCHEDULER = "ddtree.serving.scheduling.scheduler.TreeScheduler"
ASYNC_SCHEDULER = "ddtree.serving.scheduling.scheduler.AsyncTreeScheduler"


class TreeConfig(BlockConfig):
    """`num_speculative_tokens` is the tree's budget; the drafter's block comes from its checkpoint."""

    speculator_class = "ddtree.serving.drafting.speculator.TreeSpeculator"
    supported_options = frozenset({"speculator_options"})
    supports_watermarking = False
    prefer_dense_token_history = True  # Builders read it every round.

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: Any) -> None:
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = DEFAULT_BUDGET

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        given = spec.speculator_options or {}
        if unknown := sorted(given.keys() - OPTIONS.keys()):
            raise DDTreeError(f"unknown speculator_options {unknown}; choose from {', '.join(OPTIONS)}")
        spec.speculator_options = OPTIONS | given
        RecordOptions.read(spec.speculator_options)
        read_checkpoint(spec)
        config = cls(spec)
        config._settle_tree()
        config._settle_size()
        config._warn_of_a_chains_budget()
        _choose_worker(spec.target_parallel_config)
        _extend_engine_config()

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.spec_config.speculator_options
        return options

    @property
    def tree(self) -> TreeSpec:
        options = self.options
        return TreeSpec(options["tree"], self.num_speculative_tokens, options["width"], options["block_size"])

    @property
    def recording(self) -> RecordOptions | None:
        return RecordOptions.read(self.options)

    @property
    def shares_experts(self) -> bool:
        """Whether data-parallel ranks must all run the same steps."""
        spec = self.spec_config
        return bool(spec.target_parallel_config.data_parallel_size > 1 and spec.target_model_config.is_moe)

    @property
    def times_for_recording(self) -> bool:
        """A recording holds the cost of every size, even if the server's own is prescribed."""
        return self.recording is not None and not self.shares_experts

    def builder(self, head: AdaptiveHead | None = None) -> Builder:
        return self.tree.builder(self.depth, head, self.spec_config.target_model_config.get_vocab_size())

    def chain_builder(self) -> Builder:
        return TreeSpec("chain", self.num_speculative_tokens).builder(self.depth)

    def ladder(self, scheduler_config: Any) -> Ladder:
        budget = self.builder().budget  # A chain or a fixed tree may not use all that it is given.
        max_requests = scheduler_config.max_num_active_seqs or scheduler_config.max_num_seqs
        max_tokens = scheduler_config.max_num_batched_tokens
        automatic = Ladder.automatic(budget, self.depth, self.num_query_tokens, max_requests, max_tokens)
        if (table := self.spec_config.num_speculative_tokens_per_batch_size) is not None:
            sizes = build_dynamic_sd_schedule_lookup(table, max_requests, budget)
        elif self.options["size"] == "fixed":
            sizes = [budget] * (max_requests + 1)
        else:
            return automatic
        prescribed = Ladder.from_table(sizes, self.depth, max_tokens)
        return prescribed.with_room_for(automatic) if self.times_for_recording else prescribed

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> int:
        """Every running request needs room for its block, and for its tree if that can't shrink."""
        rows = max(self.num_speculative_tokens + 1, self.num_query_tokens)
        if rows > max_num_batched_tokens:
            raise DDTreeError(
                f"a round takes {rows} tokens: raise --max-num-batched-tokens from {max_num_batched_tokens}, "
                "or lower num_speculative_tokens"
            )
        return max_num_batched_tokens // (rows if self.options["size"] == "fixed" else self.num_query_tokens)

    def hash_factors(self) -> list[Any]:
        return [self.spec_config.draft_tensor_parallel_size]

    def _settle_tree(self) -> None:
        """Bad options fail here, before any weights load."""
        options = self.options
        if options["tree"] is None:
            has_head = options["head"] is not None or self.head_file() is not None
            options["tree"] = "adaptive" if has_head else "ddtree"
        if options["head"] is not None and not self.tree.is_adaptive:
            raise DDTreeError('only "tree": "adaptive" takes a "head"')
        if self.builder().budget == 0:
            raise DDTreeError(f"tree {options['tree']} has a budget of 0; drop --speculative-config instead")

    def head_file(self) -> Path | None:
        """The fitted head that is named, or else the one beside the drafter."""
        try:
            return head_file(self.drafter, self.options["head"])
        except DDTreeError as error:  # vLLM also reads checkpoints from places other than the hub.
            logger.warning_once("ddtree could not look for a fitted head, and uses none: %s", str(error))
            return None

    def _settle_size(self) -> None:
        spec = self.spec_config
        size = self.options["size"]
        if size not in SIZES:
            raise DDTreeError(f'"size" must be "auto" or "fixed", not {size!r}')
        if size == "fixed" and spec.num_speculative_tokens_per_batch_size is not None:
            raise DDTreeError('"size": "fixed" contradicts num_speculative_tokens_per_batch_size: drop one')
        if size == "auto" and self.shares_experts:
            logger.warning_once(
                'ddtree uses "size": "fixed", with no size per batch size: data-parallel ranks share this '
                "model's experts, and would deadlock if they chose differently."
            )
            self.options["size"] = "fixed"
            spec.num_speculative_tokens_per_batch_size = None

    def _warn_of_a_chains_budget(self) -> None:
        has_table = self.spec_config.num_speculative_tokens_per_batch_size is not None
        is_deliberate = has_table or self.options["size"] == "fixed" or self.options["tree"] == "chain"
        if self.num_speculative_tokens <= LONGEST_USUAL_CHAIN and not is_deliberate:
            logger.warning_once(
                "num_speculative_tokens=%d suits a chain, but for ddtree it is the most nodes in a tree. "
                "Drop it: trees then have up to %d nodes, and shrink as the load rises.",
                self.num_speculative_tokens,
                DEFAULT_BUDGET,
            )


def _choose_worker(parallel: Any) -> None:
    """vLLM's own worker would verify the tree as a chain."""
    if parallel.worker_cls in ("auto", "vllm.v1.worker.gpu_worker.Worker", WORKER):
        parallel.worker_cls = WORKER
    elif not issubclass(resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(WORKER)):
        raise DDTreeError(f"ddtree needs its own worker: drop --worker-cls, or name a subclass of {WORKER}")


def _choose_scheduler(scheduler: Any) -> None:
    """vLLM's own scheduler would neither size the trees nor tell which of a grammar's masks are right."""
    if scheduler.scheduler_cls in (None, SCHEDULER, ASYNC_SCHEDULER):
        scheduler.scheduler_cls = ASYNC_SCHEDULER if scheduler.async_scheduling else SCHEDULER
    else:
        from ..scheduling.scheduler import with_trees  # The front end otherwise needs no scheduler.

        scheduler.scheduler_cls = with_trees(scheduler.get_scheduler_cls())


@cache
def _extend_engine_config() -> None:
    """vLLM shows a method only the speculative config, which it makes before the engine's."""
    resolve = VllmConfig.__post_init__

    @wraps(resolve)
    def resolve_with_trees(config: Any) -> None:
        spec = config.speculative_config
        asks = spec is not None and spec.custom_method == METHOD
        if asks:
            note_capture_settings(config)
        resolve(config)
        if asks:
            _choose_scheduler(config.scheduler_config)

    VllmConfig.__post_init__ = resolve_with_trees
