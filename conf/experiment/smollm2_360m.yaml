# @package _global_
# SmolLM2-360M with SmolLM2-135M as its drafter, small enough for a CPU.
target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
drafter:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
