# @package _global_
# Time +experiment=diagnose on large recordings, and watch its memory.
study: diagnose_benchmark

benchmark:
  tokens: [250000, 500000, 1000000]  # the prompts' answers are repeated to fill each
  overrides: []  # for the command that is timed, such as ["diagnose.estimate_tokens=null"]
