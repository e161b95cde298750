"""vLLM's drafter models, with what they lack for the checkpoints that the standalone engine reads.

That is other trainers' names for tensors, a strict load, scaled embeddings, and gated and rnn Markov heads.
"""

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM, Qwen3DSparkModel
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from ddtree.drafters.weights import check_token_map, standard_names

from ..startup.draft_config import draft_config
from ..startup.draft_tensors import check_tensors


class ForTrees(DFlashQwen3ForCausalLM):
    """What the three families share."""

    # vLLM calls this, if it is set, whenever it has replaced the target's weights.
    refresh_derived_weights: Callable[[], None] | None = None

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.reading = draft_config(vllm_config.speculative_config)
        self.is_loaded = False

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        tensors = standard_names(dict(weights))
        if not self.is_loaded:  # A later update may bring only some of the tensors.
            check_tensors(tensors, self.reading, self.draft_model_config)
            check_token_map(tensors, self.reading.vocab_size)
            self.is_loaded = True
        # Trees don't use a confidence head.
        super().load_weights(item for item in tensors.items() if not item[0].startswith("confidence_head."))


class ScaledEmbedding:
    """vLLM applies `input_embedding_scale` only to DFlash2."""

    config: PreTrainedConfig

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        embeddings: Tensor = super().embed_input_ids(input_ids)  # type: ignore[misc]
        scale = self.config.dflash_config["input_embedding_scale"]
        return embeddings if scale == 1 else embeddings * scale


class DFlashBackbone(ScaledEmbedding, DFlashQwen3Model):
    pass


class DSparkBackbone(ScaledEmbedding, Qwen3DSparkModel):
    def __init__(self, *, vllm_config: VllmConfig, start_layer_id: int = 0, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, start_layer_id=start_layer_id, prefix=prefix)
        hidden, rank = self.config.hidden_size, self.config.markov_rank
        kind = self.config.dflash_config["markov_head_type"]
        if kind == "gated":
            self.markov_head.gate = nn.Linear(hidden + rank, rank)
        if kind == "rnn":
            self.markov_head.joint_proj = nn.Linear(hidden + 2 * rank, 3 * rank)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM would take any `gate_proj` for half of an MLP's fused projection."""
        renamed = ((name.replace("markov_head.gate_proj", "markov_head.gate"), x) for name, x in weights)
        loaded: set[str] = super().load_weights(renamed)
        return loaded


class DFlashForTrees(ForTrees):
    model_cls = DFlashBackbone


class DFlash2ForTrees(ForTrees, DFlash2Qwen3ForCausalLM):
    pass


class DSparkForTrees(ForTrees, Qwen3DSparkForCausalLM):
    model_cls = DSparkBackbone
    speculator_config_class = DFlashSpeculatorConfig  # The plugin runs every backbone as DFlash's.
