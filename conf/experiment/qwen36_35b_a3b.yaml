# @package _global_
# Qwen3.6-35B-A3B with z-lab's DFlash drafter.
# Add sampling=qwen for Qwen's recommended sampling.
target:
  path: Qwen/Qwen3.6-35B-A3B
drafter:
  path: z-lab/Qwen3.6-35B-A3B-DFlash
tree:
  budget: 31
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
  chat_template_kwargs:
    enable_thinking: true
sampling:
  max_tokens: 2048
