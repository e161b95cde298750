"""What vLLM's front end, scheduler and workers know about the method."""

from typing import Any

from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig

from ..builders import Builder, make_builder
from ..builders.adaptive import Head
from ..drafters.config import Keys
from ..errors import DDTreeError

logger = init_logger(f"vllm.{__name__}")

DEFAULT_TREE = "ddtree"
DEFAULT_BUDGET = 63  # with the root, 64 rows a request
OPTIONS = {"tree": DEFAULT_TREE, "width": None, "block_size": None, "head": None, "kernels": "auto"}
WORKER = "ddtree.serving.runner.TreeWorker"

# Every node holds a row of logits, and its DeltaNet inputs until the commit. A step this large is bound by
# arithmetic, so further requests wait instead.
MAX_STEP_NODES = 2048


class TreeConfig(DFlashSpeculatorConfig):
    """`num_speculative_tokens` is the tree's budget; the drafter's block comes from its checkpoint."""

    base_method = None  # "dflash" or "dspark", once the checkpoint has been read
    speculator_class = "ddtree.serving.speculator.TreeSpeculator"
    supported_options = frozenset({"speculator_options"})
    supports_watermarking = False
    prefer_dense_token_history = True  # builders read it every round

    @classmethod
    def default_model(cls, spec: Any) -> str:
        raise DDTreeError('ddtree needs a DFlash or DSpark checkpoint as "model" in --speculative-config')

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        draft = spec.draft_model_config
        family = draft.speculator_config_class and resolve_obj_by_qualname(draft.speculator_config_class)
        if family not in (DFlashSpeculatorConfig, DSparkSpeculatorConfig):
            raise DDTreeError(
                f'ddtree needs a DFlash or DSpark checkpoint as "model" in --speculative-config, '
                f"and {draft.model} is a {draft.architectures[0]}"
            )
        spec.method = family.base_method
        family.adapt_draft_model_config(spec)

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
        _read_checkpoint(spec)
        cls(spec).builder()  # bad options fail here, before any weights load
        _choose_worker(spec.target_parallel_config)

    @property
    def uses_separate_workspace_lane(self) -> bool:
        return bool(self.spec_config.use_dspark())

    @property
    def sample_from_anchor(self) -> bool:
        return bool(self.spec_config.draft_model_config.hf_config.sample_from_anchor)

    @property
    def num_query_tokens(self) -> int:
        return int(self.spec_config.speculator_options["block_size"])

    @property
    def depth(self) -> int:
        """How many positions the drafter predicts."""
        return self.num_query_tokens - (not self.sample_from_anchor)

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


def checkpoint_config(draft: Any) -> dict[str, Any]:
    """The drafter's config.json as it is stored. vLLM's parsed config drops some keys."""
    return dict(get_hf_file_to_dict("config.json", draft.model, draft.revision))


def _read_checkpoint(spec: Any) -> None:
    """Settle the block's size and alignment, and DSpark's head."""
    draft, options = spec.draft_model_config, spec.speculator_options
    raw = checkpoint_config(draft)
    keys = Keys(raw.get("dspark_config"), raw.get("dflash_config"), raw)
    speculators = "speculators_model_type" in raw
    anchor_first = bool(
        keys.get("sample_from_anchor", keys.get("shift_label", spec.use_dspark() and not speculators))
    )
    draft.hf_config.sample_from_anchor = anchor_first
    if spec.use_dspark():
        draft.hf_config.markov_rank = keys.size("markov_rank")  # vLLM looks only at the top level
        # Trees don't use this head, and vLLM fails on those whose shape it guesses wrongly.
        draft.hf_config.enable_confidence_head = False
        if (kind := keys.get("markov_head_type", "vanilla")) != "vanilla":
            raise DDTreeError(f"vLLM loads only vanilla Markov heads, and that of {draft.model} is {kind}")

    block = Keys(options, *keys.sections).get("block_size")
    if block is None:
        block = 8 if speculators else 15 if spec.use_dspark() else 16
        logger.warning(
            "%s states no block_size: using %d. speculator_options can set it.", draft.model, block
        )
    least = 1 if anchor_first else 2
    if type(block) is not int or block < least:
        raise DDTreeError(f"block_size must be a whole number of at least {least}, not {block!r}")
    options["block_size"] = block


def _choose_worker(parallel: Any) -> None:
    """vLLM's own worker would verify the tree as a chain."""
    if parallel.worker_cls in ("auto", "vllm.v1.worker.gpu_worker.Worker", WORKER):
        parallel.worker_cls = WORKER
    elif not issubclass(resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(WORKER)):
        raise DDTreeError(f"ddtree needs its own worker: drop --worker-cls, or name a subclass of {WORKER}")
