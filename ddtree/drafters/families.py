"""Which checkpoints are block drafters, and which of those ddtree implements.

Many families add a head to DFlash's layers. Read as plain DFlash they would still give the right text, only
slower. So an architecture must be listed here to be loaded, and one that is newer than this file is refused.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import DDTreeError
from .keys import Keys

IMPLEMENTED = "DFlash, DFlash2 and DSpark"
# What trainers call the layers of `backbone.py`. The tensors then tell the three families apart.
ARCHITECTURES = (
    "DFlashDraftModel",
    "DFlash2DraftModel",
    "DFlashMuseGlimmerAssistantModel",
    "DSparkDraftModel",
    "MuseGlimmerAssistantModel",
    "Qwen3DSparkModel",
    "Qwen3ForCausalLM",
    "Qwen3OmniDSparkModel",
)
# Families that are refused by name, and the words that give them away in a label, a key or a tensor's name.
OTHER_FAMILIES = {
    "DFly": ("dfly",),
    "Domino": ("domino", "prefix_gru"),
    "DSpine": ("dspine", "selected_prefix_", "transfer_dim", "transfer_codebook"),
    "LiLiCorr": ("lilicorr",),
    "XPress": ("xpress",),
}
LABEL_KEYS = ("architectures", "model_type", "projector_type", "speculators_model_type")
DRAFTER_KEYS = ("speculators_model_type", "dflash_config", "dspark_config", "target_layer_ids", "markov_rank")


def is_block_drafter(raw: Mapping[str, Any]) -> bool:
    """Whether a config.json is a block drafter's. Some give a language model's `model_type`."""
    labels = f"{raw.get('architectures')} {raw.get('model_type')}".lower()
    has_key = any(raw.get(key) is not None for key in DRAFTER_KEYS)
    return has_key or "dflash" in labels or "dspark" in labels


def refuse_other_families(raw: Mapping[str, Any], tensor_names: Iterable[str] = ()) -> None:
    """Raise if a drafter's config.json or tensors show a family in `OTHER_FAMILIES`."""
    keys = Keys.drafting(raw)
    labels = [f"{key}: {keys.get(key)}" for key in LABEL_KEYS]
    set_keys = [key for section in keys.sections for key, value in section.items() if value]
    for sign in (*labels, *set_keys, *tensor_names):
        text = sign.lower().replace("express", "")  # an ordinary word, which is no sign of XPress
        for family, words in OTHER_FAMILIES.items():
            if any(word in text for word in words):
                raise DDTreeError(
                    f"the drafter is of the {family} family (it has `{sign}`), and ddtree implements only "
                    f"{IMPLEMENTED}"
                )


def check_family(raw: Mapping[str, Any], tensor_names: Iterable[str]) -> None:
    """Raise unless a block drafter is of a family that ddtree implements."""
    refuse_other_families(raw, tensor_names)
    if "speculators_model_type" in raw:  # That key decides, and `FAMILY_VALUES` lists its values.
        return
    for name in Keys(raw).items("architectures", str, []):
        if name not in ARCHITECTURES:
            raise DDTreeError(
                f"the drafter is a {name}, and ddtree implements only {IMPLEMENTED}. If it is one of these "
                'under another name, set "architectures": ["DFlashDraftModel"] in its config.json'
            )
