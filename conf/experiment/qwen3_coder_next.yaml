# @package _global_
# Qwen3-Coder-Next with z-lab's DFlash drafter. Its weights take 150 GiB in bfloat16.
target:
  path: Qwen/Qwen3-Coder-Next
drafter:
  path: z-lab/Qwen3-Coder-Next-DFlash
tree:
  budget: 31
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
sampling:
  max_tokens: 2048
