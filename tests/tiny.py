"""Tiny random checkpoints in the real layouts, and a drafter that knows the answer."""

import json

import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ddtree.builders.adaptive.adapter import Adapter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.config import parse_config
from ddtree.tree import Lattice

VOCAB, HIDDEN, LAYERS = 96, 32, 3
EOS, MASK = 1, 2
FAMILIES = ["llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
OTHER_FAMILIES = ["qwen3_next", "gpt_oss", "gemma4"]
WINDOW = 3  # of gpt_oss and gemma4
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)
TEMPLATE = "{% for m in messages %}{{ 't3' if m.role == 'user' else 't4' }} {{ m.content }} {% endfor %}t5"


def target_config(family, **changes):
    keys = dict(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=1024,
        initializer_range=0.2,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=EOS,
    )
    if family != "qwen3_5_moe":
        keys |= dict(intermediate_size=48)
    if family.endswith(("moe", "next")):
        keys |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    if family in ("qwen3_5_moe", "qwen3_next"):
        keys |= dict(shared_expert_intermediate_size=16)
    if family.startswith(("qwen3_5", "qwen3_next")):
        keys |= dict(
            layer_types=["linear_attention", "full_attention", "linear_attention"],
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5),
        )
    if family.startswith("qwen3_5"):
        keys["rope_parameters"] |= dict(mrope_section=[2, 1, 1])
    if family == "qwen3_next":  # one key head would hide the order of the projection's rows
        keys |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
    if family == "gpt_oss":
        keys |= dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=WINDOW, swiglu_limit=1.0)
        keys["rope_parameters"] = dict(
            rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256, truncate=False
        )
    if family.startswith("gemma4"):
        keys |= dict(
            layer_types=["sliding_attention", "sliding_attention", "full_attention"],
            sliding_window=WINDOW,
            global_head_dim=32,
            num_global_key_value_heads=1,
            attention_k_eq_v=True,
            final_logit_softcapping=5.0,
        )
    if family == "gemma4":
        keys |= dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCAB)
    if family.startswith(("qwen3_5", "gemma4")):
        family += "_text"
    return tf.AutoConfig.for_model(family, **(keys | changes))


def save_target(folder, family, wrapped=False, seed=0, **changes):
    """Saves a target with its tokenizer ("t0", "t1", ...), and returns the transformers model."""
    torch.manual_seed(seed)
    config = target_config(family, **changes)
    if wrapped:
        vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=HIDDEN)
        if family == "gemma4":
            vision = dict(
                num_hidden_layers=1, hidden_size=16, intermediate_size=16, position_embedding_size=4
            )
        config = tf.AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision)
    model = (tf.AutoModelForImageTextToText if wrapped else tf.AutoModelForCausalLM).from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # equal weights would hide a norm in the wrong place
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif name.endswith("A_log"):  # a slow decay keeps a wrong state visible
            parameter.data.uniform_(-4, -2)
        elif name.endswith((".bias", "proj_bias", "scale")) and ".visual." not in name:  # all zeros or ones
            parameter.data += 0.3 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    words = Tokenizer(
        models.WordLevel({f"t{i}": i for i in range(config.get_text_config().vocab_size)}, "t0")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    return model.eval().requires_grad_(False)


def drafter_config(**changes):
    """A config.json in z-lab's layout."""
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": HIDDEN,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": VOCAB,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "block_size": 5,
        "num_target_layers": LAYERS,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
    } | changes


def drafter_tensors(config, seed=0):
    torch.manual_seed(seed)
    shapes = Backbone(parse_config(config, {}, LAYERS)).state_dict()
    return {name: 0.2 * torch.randn_like(t) + ("norm" in name) for name, t in shapes.items()}


def save_drafter(folder, config=None, tensors=None):
    config = config or drafter_config()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or drafter_tensors(config), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


class Oracle:
    """A drafter that knows each text, and ranks the true token first, second or third by turns."""

    taps, block_size = (), 5

    def __init__(self, texts, rank=lambda position: position % 3, vocab=VOCAB):
        self.texts, self.rank, self.vocab = texts, rank, vocab

    def depth(self, block_size):
        return block_size - 1

    def describe(self):
        return "oracle"

    def new_state(self, batch, capacity, block_size):
        self.block_size = block_size
        return self

    def reset(self, *args):
        """It reads everything from the history."""

    prefill = commit = reset

    def draft(self, history, width):
        logits = torch.full((len(history.tokens), self.block_size - 1, self.vocab), -9.0)
        for b, position in enumerate(history.position.tolist()):
            so_far = history.tokens[b, : position + 1].tolist()
            text = next((text for text in self.texts if text[: position + 1] == so_far), [])
            for d, token in enumerate(text[position + 1 : position + self.block_size]):
                for place in range(3):
                    logits[b, d, (token + 7 * (place - self.rank(position + 1 + d))) % self.vocab] = (
                        -0.2 * place
                    )
        return Lattice.from_logits(logits.to(history.tokens.device), width)


def random_adapter():
    """It knows two tokens in three, and changes the drafter's order a lot."""
    torch.manual_seed(0)
    known = torch.arange(VOCAB)[torch.arange(VOCAB) % 3 > 0].roll(7)
    adapter = Adapter(VOCAB, known, torch.randn(1 + len(known), 16), width=24, inner=32).requires_grad_(False)
    adapter.query.weight *= 8
    adapter.spread.weight /= 8
    adapter.parent_gain *= 0.5 + torch.rand_like(adapter.parent_gain)
    return adapter
