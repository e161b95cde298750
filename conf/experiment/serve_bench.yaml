# @package _global_
# Time vLLM servers with and without trees. See docs/performance.md.
defaults:
  - override /tree: ddtree

study: serve_bench

target:
  path: Qwen/Qwen3.6-27B
drafter:
  path: z-lab/Qwen3.6-27B-DFlash
tree:
  budget: 63
data:
  sets: [gsm8k, math500, humaneval, mtbench]
  limit: 8
sampling:
  max_tokens: 512

serve:
  arms: [plain, dflash-5, dflash-10, dflash-15, mtp-3, ddtree]  # or any of vLLM's methods as METHOD-TOKENS
  concurrency: [1, 4, 16]
  repeats: 3
  args: ""  # more arguments of `vllm serve`, as one string or a list
  speculation: {}  # more keys of --speculative-config, such as draft_tensor_parallel_size
  url: null  # measure this running vLLM or SGLang server instead of starting any
  start_timeout: 1800  # seconds
