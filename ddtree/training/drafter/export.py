"""The trained drafter as a folder that vLLM loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ddtree.drafters.config import DRAFTER_FORMAT, DraftConfig, to_zlab
from ddtree.drafters.keys import Keys
from ddtree.drafters.shortlist import SHORTLIST_FILE, read_shortlist, save_shortlist
from ddtree.files import atomic, write_json
from ddtree.hub import CONFIG_FILES, locate, read_json
from ddtree.serving.flags import chain_config, speculative_config, speculative_flag
from ddtree.target import Target

from ..answers import Answer
from .loss import Distillation

# These describe files and tensors of the initial checkpoint that the export doesn't have.
STALE_KEYS = (
    "auto_map",
    "_name_or_path",
    "torch_dtype",
    "has_embed_tokens",
    "has_lm_head",
    "has_own_lm_head",
)
LEAST_MASS = 0.1  # A token joins a shortlist if the target expects it this many times in the new answers.


def export(loss: Distillation, target: Target, init: str | None, folder: Path) -> None:
    tensors = dict(loss.backbone.state_dict())
    tensors["fc.weight"] = tensors["fc.weight"] * loss.tap_scale
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
    initial = read_json(locate(init, CONFIG_FILES) / "config.json") if init else {}
    config = _config(loss.backbone.config, target, initial)
    write_json(folder / "config.json", config | {"ddtree_format": DRAFTER_FORMAT})


def _config(config: DraftConfig, target: Target, initial: Mapping[str, Any]) -> dict[str, Any]:
    """The initial config.json if it is in z-lab's layout, so that every server reads the two alike."""
    ours = to_zlab(config, len(target.layers))
    if initial.get("architectures") == ours["architectures"] and "dflash_config" in initial:
        kept = {key: value for key, value in initial.items() if key not in STALE_KEYS}
        return kept | {"dtype": ours["dtype"]}
    # Without this key, vLLM would take transformers' default of 32,768 for the drafter's limit.
    length = Keys.backbone(initial).get("max_position_embeddings", target.max_length)
    return ours | {"max_position_embeddings": length}


def extend_shortlist(
    init: str, mass: Tensor, answers: Sequence[Answer], allowed: Tensor, folder: Path
) -> None:
    """Save the shortlist of `init` with the tokens that `answers` have or expect.

    `mass` [vocab] counts how often each is expected, and `allowed` [vocab] says which may be added.
    """
    file = locate(init, CONFIG_FILES) / SHORTLIST_FILE
    if not file.exists():
        return  # It drafted every token, and still does.
    old = read_shortlist(file, len(mass))
    expected = (mass >= LEAST_MASS).nonzero()[:, 0]
    quoted = [answer.tokens.long() for answer in answers]  # Answers quote their prompts.
    new = torch.cat([expected, *quoted])
    token_ids = torch.cat([old, new[allowed[new]]]).unique()
    save_shortlist(folder / SHORTLIST_FILE, token_ids)
    print(f"The shortlist keeps its {len(old):,} tokens, and gains {len(token_ids) - len(old):,}.")


def serving_flags(config: DraftConfig, folder: Path) -> list[str]:
    """For the plugin and, if it is a DFlash drafter, for vLLM's own chain."""
    choices = [speculative_config(str(folder))]
    if config.family == "DFlash":
        depth = config.block_size - (not config.anchor_first)
        choices.append(chain_config(str(folder), None, depth, "dflash"))
    return [speculative_flag(choice) for choice in choices]
