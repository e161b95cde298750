# @package _global_
# Time vLLM's decode steps with and without trees, on random weights. Nothing is downloaded.
study: serve_steps

sampling:
  temperature: 0

steps:
  arms: [plain, dflash-15, ddtree-15, ddtree-63, adaptive-63]  # dflash-TOKENS, or TREE-BUDGET at a fixed size
  concurrency: [1, 2, 4, 8, 16, 32, 64]
  repeats: 3
  context: 512  # tokens of each prompt
  timed: 25  # steps in each run
  args: ""  # more of vLLM's engine arguments, as one string or a list
  speculation: {}  # more keys of --speculative-config
  # Qwen3.6-27B and its DFlash drafter.
  target:
    {architectures: [Qwen3_5ForCausalLM], model_type: qwen3_5_text, dtype: bfloat16, mamba_ssm_dtype: float32,
     vocab_size: 248320, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 64,
     num_attention_heads: 24, num_key_value_heads: 4, head_dim: 256, max_position_embeddings: 262144,
     linear_num_key_heads: 16, linear_num_value_heads: 48, linear_key_head_dim: 128, linear_value_head_dim: 128,
     rope_parameters: {rope_type: default, rope_theta: 1.0e+7, partial_rotary_factor: 0.25,
                       mrope_section: [11, 11, 10], mrope_interleaved: true}}
  drafter:
    {architectures: [DFlashDraftModel], model_type: qwen3, num_hidden_layers: 5, intermediate_size: 17408,
     num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, rope_theta: 1.0e+7, block_size: 16,
     use_sliding_window: true, sliding_window: 2048,
     layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention],
     dflash_config: {mask_token_id: 5, target_layer_ids: [1, 16, 31, 46, 61]}}
