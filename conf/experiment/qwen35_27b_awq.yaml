# @package _global_
# Qwen3.5-27B in int4 with z-lab's DFlash drafter.
target:
  path: cyankiwi/Qwen3.5-27B-AWQ-4bit
  backend: auto  # vLLM where it is installed, which keeps the weights quantised
drafter:
  path: z-lab/Qwen3.5-27B-DFlash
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
