"""The engine's check of a drafter's tensors, for the checkpoints that vLLM loads.

vLLM's loaders take the first rows of a matrix that has too many, and leave a missing tensor as it was.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ddtree.drafters.config import DraftConfig
from ddtree.drafters.heads import DraftHeads
from ddtree.drafters.weights import check_match, empty_backbone, standard_names

# The check tells only floats, indices and everything else apart.
HEADER_TYPES = dict.fromkeys(("BF16", "F16", "F32", "F64"), torch.float32)
HEADER_TYPES |= dict.fromkeys(("I32", "I64"), torch.int64)


def read_headers(source: str, revision: str | None) -> dict[str, Tensor]:
    """A checkpoint's tensors on the meta device, by standard name. Empty if only a download would tell."""
    headers = standard_names(get_safetensors_params_metadata(source, revision=revision))
    headers.pop("__metadata__", None)
    types = {name: HEADER_TYPES.get(header["dtype"], torch.uint8) for name, header in headers.items()}
    return {name: torch.empty(headers[name]["shape"], dtype=types[name], device="meta") for name in headers}


def check_tensors(tensors: Mapping[str, Tensor], config: DraftConfig, model_config: ModelConfig) -> None:
    """Raise unless the tensors, which have standard names, are those that `config` describes."""
    stored = {name: tensor for name, tensor in tensors.items() if name != "t2d"}
    modules = {name.rpartition(".")[0] for name in stored}
    backbone = empty_backbone(config, [f"{module}.weight" for module in modules])
    with torch.device("meta"):
        expected = backbone.state_dict() | DraftHeads(config).state_dict()
        if model_config.hf_config.dflash_config["attention_sink_bias"]:
            for layer in range(len(config.windows)):
                expected[f"layers.{layer}.self_attn.attention_sink_bias"] = torch.empty(config.heads)
    if model_config.quantization:
        stored = _unquantised(stored, expected)
    check_match(stored, expected)


def _unquantised(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`stored` without scales, and with a plain matrix in place of each quantised one.

    Most formats pack the columns and keep the rows, so the rows are still checked.
    """
    plain = {name: tensor for name, tensor in stored.items() if not name.endswith(("_scale", "_zero_point"))}
    for name, matrix in expected.items():
        prefix = name.removesuffix("weight")
        parts = [part for part in stored if part.startswith(prefix) and part != f"{prefix}bias"]
        if matrix.dim() != 2 or parts in ([], [name]):
            continue
        packed = stored.get(name, stored.get(f"{name}_packed", matrix))
        is_flattened = packed.shape[1:] == (1,)  # as by bitsandbytes
        for part in parts:
            plain.pop(part, None)
        plain[name] = matrix if is_flattened else matrix.new_empty(len(packed), matrix.shape[1])
    return plain
