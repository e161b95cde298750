# @package _global_
# Time a vLLM server with trees against vLLM's best chain. See docs/performance.md.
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
  # METHOD-TOKENS is any of vLLM's methods. With -table it follows `table`, and -ragged is adaptive verification.
  # ddtree is the plugin with `tree.*`, and TREE-BUDGET is a tree of a fixed size.
  arms: [plain, dflash-3, dflash-7, dflash-15, dflash-15-table, dflash-15-ragged, mtp-3, ddtree]
  table: [[1, 8, 15], [9, 32, 7], [33, 256, 3]]  # fewest and most requests, and their drafted tokens
  probabilistic: true  # when sampling, the drafter's chains also run with sampled drafts
  concurrency: [1, 4, 16]
  contexts: [null]  # prompts are padded to this many tokens; null leaves them as they are
  repeats: 3
  args: ""  # more arguments of `vllm serve`, as one string or a list
  speculation: {}  # more keys of --speculative-config, such as draft_tensor_parallel_size
  url: null  # measure this running vLLM or SGLang server instead of starting any
  start_timeout: 1800  # seconds
