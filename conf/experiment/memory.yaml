# @package _global_
# Measure the peak memory of long prompts, beside short ones and when recording, on small random models.
study: memory

batch_size: 32
tree:
  name: ddtree
  budget: 15
sampling:
  max_tokens: 16
  ignore_eos: true

memory:
  long_tokens: 30000  # decoded alone, and beside the short prompts
  short_prompts: 31
  short_tokens: 32
  recorded_tokens: 12000  # decoded, and recorded
  repeats: 3
