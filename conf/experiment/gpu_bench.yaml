# @package _global_
# Check and time the kernels and whole rounds on a GPU, with random weights. Nothing is downloaded.
study: gpu_bench

bench:
  seconds: 900  # parts that haven't ended by then are stopped
  repeats: 20
  nodes: 64  # the root included
  contexts: [1024, 4096, 32768, 131072]
  round_context: 1024
  batches: [1, 4, 16]  # requests in a round; each is timed greedy and with Qwen's sampling
  prefill_tokens: 8192
  kernels: triton  # in whole rounds
  kernel_shape: {}  # changes to Qwen3.6-27B's shapes, by the fields of kernels.cases.Shape
  models:  # null leaves one out
    qwen36_27b:
      target:
        {model_type: qwen3_5_text, vocab_size: 248320, hidden_size: 5120, intermediate_size: 17408,
         num_hidden_layers: 64, num_attention_heads: 24, num_key_value_heads: 4, head_dim: 256,
         linear_num_key_heads: 16, linear_num_value_heads: 48}
      drafter:
        {num_hidden_layers: 5, intermediate_size: 17408, num_attention_heads: 32, num_key_value_heads: 8,
         head_dim: 128, rope_theta: 1.0e+7, target_layer_ids: [1, 16, 31, 46, 61], sliding_window: 2048,
         layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention]}
    qwen3_8b:
      target:
        {model_type: qwen3, vocab_size: 151936, hidden_size: 4096, intermediate_size: 12288,
         num_hidden_layers: 36, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128}
      drafter:
        {num_hidden_layers: 5, intermediate_size: 12288, num_attention_heads: 32, num_key_value_heads: 8,
         head_dim: 128, rope_theta: 1.0e+6, target_layer_ids: [1, 9, 17, 25, 33]}
    qwen36_35b_a3b:
      target:
        {model_type: qwen3_5_moe_text, vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40,
         num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256, linear_num_key_heads: 16,
         linear_num_value_heads: 32, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512,
         shared_expert_intermediate_size: 512}
      drafter:
        {num_hidden_layers: 6, intermediate_size: 6144, num_attention_heads: 32, num_key_value_heads: 8,
         head_dim: 128, rope_theta: 1.0e+7, target_layer_ids: [1, 6, 11, 16, 22, 27, 32, 37], sliding_window: 4096,
         layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention,
                       sliding_attention, full_attention]}
