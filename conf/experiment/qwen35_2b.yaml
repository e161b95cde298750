# @package _global_
# Qwen3.5-2B, beside its drafter's model card at blocks 8 and 16.
published: qwen35_2b
target:
  path: Qwen/Qwen3.5-2B
drafter:
  path: taobao-mnn/Qwen3.5-2B-Dflash
  block_size: 16
tree:
  budget: 63
data:
  sets: [gsm8k, math500, aime25, humaneval, mbpp, mtbench]
  limit: 128
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
  turns: null
sampling:
  max_tokens: 2048
