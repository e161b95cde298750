"""The sizes of published models, and the keys that each trainer writes them under. No weights are needed.

`config(name)` gives a config.json. Keys that ddtree must pass over, such as `use_cache`, are there too.
"""

import copy

SLIDING, FULL = "sliding_attention", "full_attention"
QWEN3_VOCAB, QWEN35_VOCAB = 151936, 248320
FROM_TRANSFORMERS = dict(
    attention_bias=False, attention_dropout=0.0, hidden_act="silu", initializer_range=0.02, use_cache=True
)


def config(name):
    return copy.deepcopy((TARGETS | DRAFTERS)[name])


def sizes(hidden, mlp, layers, heads=32, kv_heads=8, head_dim=128, vocab=QWEN35_VOCAB):
    keys = dict(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=vocab,
        max_position_embeddings=40960 if vocab == QWEN3_VOCAB else 262144,
        rms_norm_eps=1e-6,
        tie_word_embeddings=False,
    )
    return {name: value for name, value in keys.items() if value is not None}


def rope(**keys):
    """As transformers 5 writes it. Version 4 has `rope_theta` and `rope_scaling` at the top."""
    return dict(rope_parameters=dict(rope_type="default", rope_theta=10**7, **keys))


def qwen3(hidden, mlp, **keys):
    named = dict(architectures=["Qwen3ForCausalLM"], model_type="qwen3", torch_dtype="bfloat16")
    no_window = dict(sliding_window=None, use_sliding_window=False, max_window_layers=36)
    rest = dict(rope_theta=10**6, rope_scaling=None, bos_token_id=151643, eos_token_id=151645)
    return named | FROM_TRANSFORMERS | sizes(hidden, mlp, 36, vocab=QWEN3_VOCAB) | no_window | rest | keys


def qwen35(text_sizes, **keys):
    """A hybrid, wrapped beside a vision tower."""
    has_experts = "num_experts" in text_sizes
    kind = "qwen3_5_moe" if has_experts else "qwen3_5"
    text = dict(
        model_type=f"{kind}_text",
        dtype="bfloat16",
        eos_token_id=248044,
        attn_output_gate=True,
        full_attention_interval=4,
        layer_types=(["linear_attention"] * 3 + [FULL]) * (text_sizes["num_hidden_layers"] // 4),
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        mtp_use_dedicated_embeddings=False,
        **rope(partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True),
    )
    return dict(
        architectures=[f"Qwen3_5{'Moe' * has_experts}ForConditionalGeneration"],
        model_type=kind,
        text_config=FROM_TRANSFORMERS | text | text_sizes | keys,
        vision_config=dict(model_type=kind, depth=27, hidden_size=1152),
        image_token_id=248056,
        tie_word_embeddings=False,
    )


DENSE_27B = sizes(5120, 17408, 64, 24, 4, 256) | dict(linear_num_value_heads=48)
EXPERTS_35B = sizes(2048, None, 40, 16, 2, 256) | dict(
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    router_aux_loss_coef=0.001,
)
SINCE_36 = dict(partial_rotary_factor=0.25, bos_token_id=248044, pad_token_id=None)
TARGETS = {
    "Qwen--Qwen3-4B": qwen3(2560, 9728, tie_word_embeddings=True),
    "Qwen--Qwen3-8B": qwen3(4096, 12288),
    "Qwen--Qwen3.5-27B": qwen35(DENSE_27B, mlp_only_layers=[]),
    "Qwen--Qwen3.5-35B-A3B": qwen35(EXPERTS_35B, mlp_only_layers=[]),
    "Qwen--Qwen3.6-27B": qwen35(DENSE_27B, output_gate_type="swish", **SINCE_36),
    "Qwen--Qwen3.6-35B-A3B": qwen35(EXPERTS_35B, output_router_logits=False, **SINCE_36),
}


def z_lab(drafter_sizes, target_layers, taps, mask, window=None, full=1, family="DFlash", inner=(), **keys):
    """z-lab's layout, which SpecForge writes too. With a window, all but the last `full` layers slide."""
    layers = drafter_sizes["num_hidden_layers"]
    sliding = layers - full if window else 0
    layout = dict(
        architectures=[f"{family}DraftModel"],
        auto_map={"AutoModel": f"{family.lower()}.{family}DraftModel"},
        model_type="qwen3",
        dtype="bfloat16",
        transformers_version="5.7.0",
        bos_token_id=None,
        eos_token_id=drafter_sizes["vocab_size"] - 1,
        pad_token_id=None,
        num_target_layers=target_layers,
        layer_types=[SLIDING] * sliding + [FULL] * (layers - sliding),
        max_window_layers=layers,
        sliding_window=window,
        use_sliding_window=bool(window),
        dflash_config=dict(inner, target_layer_ids=taps, mask_token_id=mask),
    )
    return FROM_TRANSFORMERS | drafter_sizes | layout | keys


def dflash2(drafter_sizes, target_layers, taps, mask):
    inner = dict(block_size=8, conv_group_size=16, conv_kernel_size=2, selector_rank=256, selector_top_k=16)
    return z_lab(
        drafter_sizes, target_layers, taps, mask, 2048, 0, "DFlash2", inner, is_causal=False, **rope()
    )


def torchspec(drafter_sizes, target_layers, taps, mask, **keys):
    """Every key is at the top, none gives a block size, and `num_target_layers` counts the taps."""
    target = dict(target_hidden_size=drafter_sizes["hidden_size"], target_num_hidden_layers=target_layers)
    return (
        drafter_sizes
        | target
        | dict(num_target_layers=len(taps), target_layer_ids=taps, mask_token_id=mask)
        | keys
    )


FOR_8B = sizes(4096, 12288, 5, vocab=QWEN3_VOCAB)
FOR_27B = sizes(5120, 17408, 5)
FOR_35B = sizes(2048, 6144, 6)
TAPS_8B, TAPS_35B, FIRST_TAPS_35B = [1, 9, 17, 25, 33], [1, 6, 11, 16, 22, 27, 32, 37], [1, 10, 19, 28, 37]
FIRST_LAYOUT = dict(block_size=16, rope_theta=10**7, rope_scaling=None)
RETRAINED = dict(inner=dict(block_size=16), **rope())
YARN = dict(rope_type="yarn", type="yarn", factor=64.0, original_max_position_embeddings=4096)
YARN |= dict(beta_fast=32.0, beta_slow=1.0)
MARKOV = dict(markov_rank=256, markov_head_type="vanilla")
MARKOV |= dict(enable_confidence_head=True, confidence_head_with_markov=True)
DRAFTERS = {
    "incoai--Qwen3.6-35B-A3B-DFlash2": dflash2(FOR_35B, 40, TAPS_35B, 248077),
    "z-lab--Qwen3.8-27B-DFlash2": dflash2(FOR_27B, 64, [5, 19, 33, 47, 61], 248070),
    "z-lab--Qwen3.5-4B-DFlash": z_lab(
        sizes(2560, 9216, 6), 32, list(range(1, 30, 4)), 248077, 4096, tie_word_embeddings=True, **RETRAINED
    ),
    "z-lab--Qwen3.6-35B-A3B-DFlash": z_lab(FOR_35B, 40, TAPS_35B, 248077, 4096, **RETRAINED),
    "z-lab--Qwen3.6-35B-A3B-DFlash.before-retrain": z_lab(
        sizes(2048, 6144, 8, kv_heads=4), 40, FIRST_TAPS_35B, 248070, **FIRST_LAYOUT | dict(rope_scaling=YARN)
    ),
    "specforge--qwen3-8b-dflash": z_lab(FOR_8B, 36, TAPS_8B, 151669, **FIRST_LAYOUT | dict(rope_theta=10**6)),
    "specforge--qwen3.6-27b-dflash": z_lab(FOR_27B, 64, [1, 16, 31, 46, 61], 248070, 2048, **FIRST_LAYOUT),
    "specforge--qwen3.6-27b-dspark": z_lab(
        FOR_27B,
        64,
        [2, 17, 32, 47, 62],
        248070,
        family="DSpark",
        inner=MARKOV | dict(projector_type="dspark", attention_mode="gqa", confidence_head_alpha=1.0),
        target_hidden_size=None,
        max_window_layers=28,
        **FIRST_LAYOUT,
    ),
    "torchspec--qwen3-8b-dspark": torchspec(
        sizes(4096, 12288, 5, head_dim=None, vocab=QWEN3_VOCAB),
        36,
        TAPS_8B,
        151669,
        architectures=["Qwen3DSparkModel"],
        model_type="qwen3_dspark",
        rope_theta=1e6,
        **MARKOV,
    ),
    "torchspec--qwen3.6-35b-a3b-dflash": torchspec(
        FOR_35B, 40, TAPS_35B, 248077, architectures=["DFlashDraftModel"], model_type="dflash", rope_theta=1e7
    ),
    # Its layers are called Llama's, and keep two keys of the target's that mean nothing here: the window
    # and the partial rotary factor.
    "speculators--user-trained-dflash": dict(
        architectures=["DFlashDraftModel"],
        auto_map={"": "config.DFlashSpeculatorConfig"},
        speculators_model_type="dflash",
        speculators_version="0.7.0",
        speculators_config=dict(
            algorithm="dflash",
            default_proposal_method="greedy",
            proposal_methods=[dict(proposal_type="greedy", speculative_tokens=15)],
            verifier=dict(architectures=[], name_or_path="Qwen/Qwen3.6-35B-A3B"),
        ),
        transformer_layer_config=FROM_TRANSFORMERS
        | sizes(2048, 6144, 8, 16, 2, 256)
        | dict(model_type="llama", layer_types=[FULL] * 8, mlp_bias=False, pretraining_tp=1)
        | dict(sliding_window=2048, **rope(partial_rotary_factor=0.25)),
        aux_hidden_state_layer_ids=FIRST_TAPS_35B,
        block_size=16,
        draft_vocab_size=QWEN35_VOCAB,
        dtype="bfloat16",
        mask_token_id=248077,
        max_anchors=1024,
        sliding_window_non_causal=False,
        target_hidden_size=None,
        tie_word_embeddings=False,
    ),
}


def tensors_of_27b():
    """The shape of each tensor in the text model of Qwen3.5-27B, 3.6-27B and 3.8-27B."""
    hidden, mlp = 5120, 17408
    keys, values = 16 * 128, 48 * 128  # of DeltaNet
    every = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    every |= {f"mlp.{name}_proj.weight": [mlp, hidden] for name in ("gate", "up")}
    every["mlp.down_proj.weight"] = [hidden, mlp]
    deltanet = dict(
        conv1d=[2 * keys + values, 1, 4],
        norm=[128],
        in_proj_a=[48, hidden],
        in_proj_b=[48, hidden],
        in_proj_qkv=[2 * keys + values, hidden],
        in_proj_z=[values, hidden],
        out_proj=[hidden, values],
    )
    linear = {f"linear_attn.{name}.weight": shape for name, shape in deltanet.items()}
    linear |= {"linear_attn.A_log": [48], "linear_attn.dt_bias": [48]}
    attention = dict(
        q_proj=[2 * 24 * 256, hidden],  # with the output's gate
        k_proj=[4 * 256, hidden],
        v_proj=[4 * 256, hidden],
        o_proj=[hidden, 24 * 256],
        q_norm=[256],
        k_norm=[256],
    )
    full = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    shapes = {name: [QWEN35_VOCAB, hidden] for name in ("lm_head.weight", "model.embed_tokens.weight")}
    shapes["model.norm.weight"] = [hidden]
    for layer in range(64):
        mixer = full if layer % 4 == 3 else linear
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in (every | mixer).items()}
    return shapes
