# @package _global_
# Gemma 4 31B with z-lab's DFlash drafter.
target:
  path: google/gemma-4-31B-it
drafter:
  path: z-lab/gemma-4-31B-it-DFlash
tree:
  budget: 63
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
sampling:
  max_tokens: 2048
