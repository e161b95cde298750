# @package _global_
# gpt-oss-20b with z-lab's DFlash drafter. Our engine unpacks its MXFP4 experts to 16 bits.
target:
  path: openai/gpt-oss-20b
  backend: auto  # vLLM where it is installed, which keeps the weights quantised
drafter:
  path: z-lab/gpt-oss-20b-DFlash
tree:
  budget: 31
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 32
  shuffle: 0  # a seed; the first rows of a set may all be of one kind
sampling:
  max_tokens: 2048
