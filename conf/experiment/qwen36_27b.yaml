# @package _global_
# Qwen3.6-27B with z-lab's DFlash drafter.
# Add sampling=qwen for Qwen's recommended sampling.
target:
  path: Qwen/Qwen3.6-27B
drafter:
  path: z-lab/Qwen3.6-27B-DFlash
tree:
  budget: 63
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
  chat_template_kwargs:
    enable_thinking: true
sampling:
  max_tokens: 2048
