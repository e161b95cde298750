"""What vLLM's front end, scheduler and workers know about the method."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.v1.spec_decode.dynamic.utils import (
    build_dynamic_sd_schedule_lookup,
    validate_and_normalize_dynamic_sd_schedule,
)

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead, head_file
from ddtree.errors import DDTreeError
from ddtree.tree import DEFAULT_BUDGET

from ..scheduling.sizing import Ladder
from ..traffic.options import RECORD_OPTIONS, RecordOptions
from .draft_config import DRAFT_OPTIONS, BlockConfig, read_checkpoint
from .engine_config import choose_worker, extend_engine_config

logger = init_logger(f"vllm.{__name__}")

LONGEST_USUAL_CHAIN = 16
SHARED_EXPERTS_SIZE = 7  # as many rows as vLLM's usual short chain, which a tree of that size can't lose to
# Options of our own making, for what the settings no longer show once they are settled.
KEPT_TABLE = "kept_table"  # the user's sizes, where vLLM would drop them
KEPT_SHARING = "kept_sharing"  # `enable_adaptive_verification`
UNNAMED_TREE = "unnamed_tree"  # the user left the tree to us
SIZES = ("auto", "fixed")
TREE_OPTIONS = {"tree": None, "size": "auto", "width": None, "head": None, "kernels": "auto", "options": None}
OPTIONS = TREE_OPTIONS | DRAFT_OPTIONS | RECORD_OPTIONS


class TreeConfig(BlockConfig):
    """`num_speculative_tokens` is the tree's budget; the drafter's block comes from its checkpoint."""

    speculator_class = "ddtree.serving.drafting.speculator.TreeSpeculator"
    supported_options = frozenset({"speculator_options"})
    supports_watermarking = False
    prefer_dense_token_history = True  # A row of `Histories` that changes owner copies a whole text from it.

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = DEFAULT_BUDGET

    @classmethod
    def apply_options(cls, spec: SpeculativeConfig) -> None:
        given = spec.speculator_options or {}
        if unknown := sorted(given.keys() - OPTIONS.keys() - {KEPT_TABLE, KEPT_SHARING, UNNAMED_TREE}):
            raise DDTreeError(f"unknown speculator_options {unknown}; choose from {', '.join(OPTIONS)}")
        spec.speculator_options = OPTIONS | given
        RecordOptions.read(spec.speculator_options)
        read_checkpoint(spec)
        config = cls(spec)
        config._settle_tree()
        config._settle_size()
        config._warn_of_a_chains_budget()
        choose_worker(spec.target_parallel_config)
        extend_engine_config()

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.spec_config.speculator_options
        return options

    @property
    def tree(self) -> TreeSpec:
        options = self.options
        sizes = self.num_speculative_tokens, options["width"], options["block_size"]
        return TreeSpec(options["tree"], *sizes, options=options["options"] or {})

    @property
    def table(self) -> list[tuple[int, int, int]] | None:
        """The user's sizes, as the first and last count of requests and the size for those."""
        table: list[tuple[int, int, int]] | None = self.spec_config.num_speculative_tokens_per_batch_size
        return table or self.options.get(KEPT_TABLE)

    @property
    def sizing(self) -> str:
        """How a step's size is chosen: "auto", "fixed" or "table"."""
        return "table" if self.table else str(self.options["size"])

    @property
    def head_name(self) -> str:
        """The head that is served: its file, "unfitted", or "none" for a tree that takes none."""
        return str(self.head_file() or "unfitted") if self.tree.is_adaptive else "none"

    @property
    def may_change_tree(self) -> bool:
        """Whether `adaptive` is served only as the default. A head gains too much to give it up."""
        return bool(self.options.get(UNNAMED_TREE)) and self.head_name == "unfitted"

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

    def ladder(self, config: VllmConfig) -> Ladder:
        budget = self.builder().budget  # A chain or a fixed tree may not use all that it is given.
        max_requests = config.scheduler_config.max_num_active_seqs or config.scheduler_config.max_num_seqs
        max_tokens = config.scheduler_config.max_num_batched_tokens
        ladder = Ladder.automatic(budget, self.depth, self.num_query_tokens, max_requests, max_tokens)
        if self.sizing != "auto":
            sizes = [budget] * (max_requests + 1)
            if self.table:
                sizes = build_dynamic_sd_schedule_lookup(self.table, max_requests, budget)
            prescribed = Ladder.from_table(sizes, self.depth, max_tokens)
            ladder = prescribed.with_room_for(ladder) if self.times_for_recording else prescribed
        # LoRA assigns its adapters to rows on the host, which doesn't know how shared rows fall.
        shares_rows = (self.sizing == "auto" or KEPT_SHARING in self.options) and not config.lora_config
        return replace(ladder, shared_up_to=budget if shares_rows else 0)

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> int:
        """Every running request needs room for its block, and for its tree if that can't shrink."""
        rows = max(self.num_speculative_tokens + 1, self.num_query_tokens)
        if rows > max_num_batched_tokens:
            raise DDTreeError(
                f"a round takes {rows} tokens: raise --max-num-batched-tokens from {max_num_batched_tokens}, "
                "or lower num_speculative_tokens"
            )
        return max_num_batched_tokens // (rows if self.options["size"] == "fixed" else self.num_query_tokens)

    def hash_factors(self) -> list[object]:
        return [self.spec_config.draft_tensor_parallel_size]

    def _settle_tree(self) -> None:
        """Bad options fail here, before any weights load."""
        options = self.options
        if options["tree"] is None:
            options["tree"] = "adaptive"
            options[UNNAMED_TREE] = options["head"] is None
        if options["head"] is not None and not self.tree.is_adaptive:
            raise DDTreeError('only "tree": "adaptive" takes a "head"')
        if self.builder().budget == 0:
            raise DDTreeError(f"tree {options['tree']} has a budget of 0; drop --speculative-config instead")

    def head(self) -> AdaptiveHead:
        file = self.head_file()
        vocab_size = self.spec_config.target_model_config.get_vocab_size()
        return AdaptiveHead.load(file, vocab_size) if file else AdaptiveHead.unfitted(vocab_size)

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
        if size == "fixed" and self.table:
            raise DDTreeError('"size": "fixed" contradicts num_speculative_tokens_per_batch_size: drop one')
        if spec.enable_adaptive_verification:  # vLLM's own would take a tree for a chain.
            spec.enable_adaptive_verification = False
            self.options[KEPT_SHARING] = True
        if self.shares_experts and self.table:
            self._keep_table()
        elif self.shares_experts and size == "auto":
            self.options["size"] = "fixed"
            if spec.num_speculative_tokens > LONGEST_USUAL_CHAIN:
                spec.num_speculative_tokens = SHARED_EXPERTS_SIZE
            logger.warning_once(
                "ddtree verifies %d nodes at any load, since data-parallel ranks that share experts can't "
                'time steps apart. num_speculative_tokens_per_batch_size or "size": "fixed" sets others.',
                spec.num_speculative_tokens,
            )

    def _keep_table(self) -> None:
        """vLLM drops a table for ranks that share experts, since its drafters would then run unequal passes.

        Ours drafts one block at any size, so the ranks stay in step unless one of them stops drafting.
        """
        table = self.options[KEPT_TABLE] = self.table
        self.spec_config.num_speculative_tokens_per_batch_size = None
        if any(size == 0 for *_, size in validate_and_normalize_dynamic_sd_schedule(table)):
            raise DDTreeError(
                "data-parallel ranks that share experts must all draft in every step: give "
                "num_speculative_tokens_per_batch_size no size of 0"
            )

    def _warn_of_a_chains_budget(self) -> None:
        is_deliberate = self.sizing != "auto" or self.options["tree"] == "chain"
        if self.num_speculative_tokens <= LONGEST_USUAL_CHAIN and not is_deliberate:
            logger.warning_once(
                "num_speculative_tokens=%d suits a chain, but for ddtree it is the most nodes in a tree. "
                "Drop it: trees then have up to %d nodes, and shrink as the load rises.",
                self.num_speculative_tokens,
                DEFAULT_BUDGET,
            )
