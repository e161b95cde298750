"""Tiny block drafters of every family, and ways to read a lattice."""

import torch

from ddtree.drafters.backbone import Backbone
from ddtree.drafters.config import parse_config
from ddtree.drafters.heads import DraftHeads
from ddtree.kernels.sampling.top_ref import scaled_logits
from ddtree.tree import History
from tests.tiny import HIDDEN, LAYERS, VOCAB, drafter_config, save_drafter

DFLASH2 = dict(conv_kernel_size=3, conv_group_size=8, selector_rank=8, selector_top_k=6)


def dspark(kind="vanilla", **changes):
    return dict(markov_rank=8, markov_head_type=kind, enable_confidence_head=True) | changes


def random_tensors(raw, layers=LAYERS, seed=0):
    config = parse_config(raw, {}, layers)
    shapes = Backbone(config).state_dict() | DraftHeads(config).state_dict()
    torch.manual_seed(seed)
    tensors = {
        name: (0.7 if "markov_w" in name or "codebook" in name else 0.2) * torch.randn(t.shape)
        + ("norm" in name)
        for name, t in shapes.items()
    }
    if rows := config.draft_vocab_size:
        ids = torch.randperm(config.vocab_size)[:rows].sort().values
        tensors["d2t"] = ids - torch.arange(rows)
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), ids)
        tensors["lm_head.weight"] = 0.2 * torch.randn(rows, config.hidden_size)
    return tensors


def save_random(folder, **changes):
    raw = drafter_config(**changes)
    return save_drafter(folder, raw, random_tensors(raw))


def random_text(length):
    torch.manual_seed(length)
    return torch.randint(VOCAB, (length,)), torch.randn(length, 2 * HIDDEN)


def history(tokens, position):
    return History(tokens[None], torch.tensor([position]), position, torch.zeros(1).long(), torch.zeros(1))


def hidden_in(drafter, draft, *arguments):
    """The hidden states [B, depth, hidden] that the drafter's heads get during `draft(*arguments, width)`."""
    given = []
    with drafter.draft_heads.register_forward_pre_hook(lambda heads, inputs: given.append(inputs[0])):
        draft(*arguments, 1)
    return given[0]


def hidden_at(drafter, tokens, taps, anchors, block_size):
    return hidden_in(drafter, drafter.lattices_at, tokens, taps, anchors, block_size)


def logits_of(drafter, hidden):
    """Before any correction for the parent."""
    return scaled_logits(drafter.lm_head(hidden), drafter.config.output_multiplier, drafter.config.softcap)


def paths(lattice, row=0, width=None):
    """Each path of tokens through the first `width` edges of every state, with its last edge's logq."""
    tokens, logq, following = (
        t[row, ..., :width].tolist() for t in (lattice.tokens, lattice.logq, lattice.next)
    )
    found, level = {}, [((), 0)]
    for depth in range(len(tokens)):
        edges = [
            ((*path, token), state, score)
            for path, at in level
            for token, score, state in zip(
                tokens[depth][at], logq[depth][at], following[depth][at], strict=True
            )
            if score > -torch.inf
        ]
        found |= {path: score for path, _, score in edges}
        level = [(path, state) for path, state, _ in edges]
    return found


def greedy_path(lattice, row=0):
    return list(max(paths(lattice, row, 1), key=len, default=()))


def in_layout(layout, raw, tensors):
    """A drafter in z-lab's layout, with its head keys at the top, as another trainer would save it."""
    if layout == "z-lab":
        return raw, tensors
    flat = {key: value for key, value in raw.items() if key != "dflash_config"} | raw["dflash_config"]
    heads = {key: flat[key] for key in dspark() if key in flat}
    if layout == "specforge":
        drafting = raw["dflash_config"] | heads | {"projector_type": "dspark"}
        return {key: raw[key] for key in raw if key not in heads} | {"dflash_config": drafting}, tensors
    if layout == "model optimizer":
        drafting = raw["dflash_config"] | heads | {"projector_type": "dspark", "shift_label": True}
        drafting["use_confidence_head"] = drafting.pop("enable_confidence_head")
        renamed = {
            name.removeprefix("markov_head.").replace("confidence_head.", "confidence_"): tensor
            for name, tensor in tensors.items()
        }
        return {key: raw[key] for key in raw if key not in heads} | {"dflash_config": drafting}, renamed
    if layout == "deepspec":
        return flat | {"architectures": ["Qwen3DSparkModel"]}, tensors
    if layout == "torchspec":
        names = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
        names = {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}
        flat |= dict(model_type="qwen3_dspark", target_num_hidden_layers=raw["num_target_layers"])
        del flat["block_size"]
        return flat, {names.get(name, name): tensor for name, tensor in tensors.items()}
    assert layout == "speculators"
    drafting = {key: flat.pop(key) for key in (*heads, "block_size", "mask_token_id")}
    return drafting | {
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": [tap + 1 for tap in flat.pop("target_layer_ids")],
        "sample_from_anchor": True,
        "transformer_layer_config": flat | {"model_type": "llama"},
    }, tensors
