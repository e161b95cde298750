"""What vLLM's front end, scheduler and workers know about the method."""

from typing import Any

from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname

from ..builders import Builder, make_builder
from ..builders.adaptive import Head
from ..errors import DDTreeError
from .draft_config import DRAFT_OPTIONS, BlockConfig, read_checkpoint

logger = init_logger(f"vllm.{__name__}")

DEFAULT_TREE = "ddtree"
DEFAULT_BUDGET = 63  # with the root, 64 rows a request
OPTIONS = {"tree": DEFAULT_TREE, "width": None, "head": None, "kernels": "auto"} | DRAFT_OPTIONS
WORKER = "ddtree.serving.runner.TreeWorker"

# Every node holds a row of logits, and its DeltaNet inputs until the commit. A step this large is bound by
# arithmetic, so further requests wait instead.
MAX_STEP_NODES = 2048


class TreeConfig(BlockConfig):
    """`num_speculative_tokens` is the tree's budget; the drafter's block comes from its checkpoint."""

    speculator_class = "ddtree.serving.speculator.TreeSpeculator"
    supported_options = frozenset({"speculator_options"})
    supports_watermarking = False
    prefer_dense_token_history = True  # builders read it every round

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
        if given.get("head") is not None and spec.speculator_options["tree"] != "adaptive":
            raise DDTreeError('only "tree": "adaptive" takes a "head"')
        read_checkpoint(spec)
        cls(spec).builder()  # bad options fail here, before any weights load
        _choose_worker(spec.target_parallel_config)

    def builder(self, head: Head | None = None) -> Builder:
        options = self.spec_config.speculator_options
        return make_builder(options["tree"], self.depth, self.num_speculative_tokens, options["width"], head)

    def chain_builder(self) -> Builder:
        return make_builder("chain", self.depth, self.num_speculative_tokens, None)

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> int:
        rows = max(self.num_speculative_tokens + 1, self.num_query_tokens)
        if rows > max_num_batched_tokens:
            raise DDTreeError(
                f"a round takes {rows} tokens: raise --max-num-batched-tokens from {max_num_batched_tokens}, "
                "or lower num_speculative_tokens"
            )
        return max(1, min(max_num_batched_tokens, MAX_STEP_NODES) // rows)

    def hash_factors(self) -> list[Any]:
        return [self.spec_config.draft_tensor_parallel_size]


def _choose_worker(parallel: Any) -> None:
    """vLLM's own worker would verify the tree as a chain."""
    if parallel.worker_cls in ("auto", "vllm.v1.worker.gpu_worker.Worker", WORKER):
        parallel.worker_cls = WORKER
    elif not issubclass(resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(WORKER)):
        raise DDTreeError(f"ddtree needs its own worker: drop --worker-cls, or name a subclass of {WORKER}")
