"""vLLM's drafter models, with what they lack for the checkpoints that the standalone engine reads.

That is other trainers' names for tensors, scaled embeddings, and gated and rnn Markov heads.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM, Qwen3DSparkModel
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from ddtree.drafters.weights import standard_names


class StandardNames:
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        """Trees don't use a confidence head."""
        tensors = standard_names(dict(weights))
        used = [(name, tensor) for name, tensor in tensors.items() if not name.startswith("confidence_head.")]
        return super().load_weights(used)  # type: ignore[misc]


class ScaledEmbedding:
    """vLLM applies `input_embedding_scale` only to DFlash2."""

    config: Any

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        embeddings: Tensor = super().embed_input_ids(input_ids)  # type: ignore[misc]
        scale = self.config.dflash_config["input_embedding_scale"]
        return embeddings if scale == 1 else embeddings * scale


class DFlashBackbone(ScaledEmbedding, DFlashQwen3Model):
    pass


class DSparkBackbone(ScaledEmbedding, Qwen3DSparkModel):
    def __init__(self, *, vllm_config: Any, start_layer_id: int = 0, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, start_layer_id=start_layer_id, prefix=prefix)
        hidden, rank = self.config.hidden_size, self.config.markov_rank
        kind = self.config.dflash_config["markov_head_type"]
        if kind == "gated":
            self.markov_head.gate = nn.Linear(hidden + rank, rank)
        if kind == "rnn":
            self.markov_head.joint_proj = nn.Linear(hidden + 2 * rank, 3 * rank)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        """vLLM would take any `gate_proj` for half of an MLP's fused projection."""
        renamed = ((name.replace("markov_head.gate_proj", "markov_head.gate"), x) for name, x in weights)
        return super().load_weights(renamed)


class DFlashForTrees(StandardNames, DFlashQwen3ForCausalLM):
    model_cls = DFlashBackbone


class DFlash2ForTrees(StandardNames, DFlash2Qwen3ForCausalLM):
    pass


class DSparkForTrees(StandardNames, Qwen3DSparkForCausalLM):
    model_cls = DSparkBackbone
    speculator_config_class = DFlashSpeculatorConfig  # The plugin runs every backbone as DFlash's.
