# @package _global_
# Qwen3-8B, beside the DDTree paper's figures.
defaults:
  - override /tree: ddtree  # the paper's

published: qwen3_8b
target:
  path: Qwen/Qwen3-8B
drafter:
  path: z-lab/Qwen3-8B-DFlash-b16
tree:
  budget: 256
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 128
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
  turns: null
  chat_template_kwargs:
    enable_thinking: false
sampling:
  max_tokens: 2048
