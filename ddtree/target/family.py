"""What a file in `families/` says about its models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.backend import Kernels
from .attention import Attention
from .experts import feed_forward
from .layers import DeltaNet, FeedForward, Layer


class Decoder(NamedTuple):
    layers: Sequence[Layer]
    norm: Tensor  # the final norm's weight
    logit_softcap: float = 0.0


def llama_layout(
    decoder: Any,
    config: Any,
    kernels: Kernels,
    mixers: Sequence[Attention | DeltaNet],
    mlp: Callable[[Any, Any, Kernels], FeedForward] = feed_forward,
    weight: Callable[[Any], Tensor] = lambda norm: norm.weight,
) -> Decoder:
    """A decoder with a norm before each mixer and MLP. `mlp` and `weight` read transformers' modules."""
    layers = [
        Layer(
            mixer_norm=weight(layer.input_layernorm),
            mixer=mixer,
            mlp_norm=weight(layer.post_attention_layernorm),
            mlp=mlp(layer.mlp, config, kernels),
            eps=config.rms_norm_eps,
        )
        for layer, mixer in zip(decoder.layers, mixers, strict=True)
    ]
    return Decoder(layers, weight(decoder.norm))


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # as config.json gives them, at its top or in `text_config`
    # From transformers' decoder module and text config. It may take over the modules' weights.
    describe: Callable[[Any, Any, Kernels], Decoder]
    # Config keys that `describe` doesn't follow, with the values that it assumes. Any other is refused.
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    skips: tuple[str, ...] = ("visual", "mtp")  # modules of a checkpoint that decoding text doesn't need
    text_prefix: str = ""  # of the decoder's tensors in a multimodal checkpoint, unless transformers knows it
    suppresses_tokens: bool = False  # vLLM applies generation_config.json's `suppress_tokens`
