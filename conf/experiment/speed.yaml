# @package _global_
# Time the tree beside plain and chain decoding, transformers and llama.cpp.
study: speed

speed:
  rivals: null  # some of chain, ddtree, transformers and llama.cpp, beside plain decoding; null is all
  repeats: 3
  pilot: null  # the prompts that budgets and block sizes are tuned on; null is the built-in set
  llama_server: llama-server
  profiles: [[200, 64], [2000, 640]]  # prompt and output tokens
