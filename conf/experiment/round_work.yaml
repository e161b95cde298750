# @package _global_
# Count a round's launches and bytes at a real model's shapes. It needs no GPU, and nothing is downloaded.
study: round_work

work:
  model: qwen36_27b  # one of gpu_bench's models
  nodes: 64  # the root included
  context: 4096
  requests: 1
