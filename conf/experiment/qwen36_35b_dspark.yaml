# @package _global_
# fal's fine-tune of Qwen3.6-35B-A3B with its DSpark drafter.
# The target is specialised, so set data.path to prompts of its kind.
target:
  path: fal/Qwen3.6-35B-A3B-Magic-Prompt-FP8
  backend: auto  # vLLM where it is installed, which keeps the weights quantised
drafter:
  path: fal/Qwen3.6-35B-A3B-Magic-Prompt-FP8-DSpark
  block_size: 8  # as it is served; it was trained at 15
tree:
  budget: 31
data:
  sets: [alpaca, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
sampling:
  max_tokens: 2048
