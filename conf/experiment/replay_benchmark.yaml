# @package _global_
# Time a sweep by replay against live decoding, and watch its memory.
defaults: [sweep, _self_]
study: replay_benchmark

sweep:
  trees: [ddtree]
  budgets: [4, 6, 8, 12, 16, 24, 32, 40, 48, 64]
  widths: [2, 3, 4, 8, null]
  block_sizes: [4, 8, 12, 16]
  report: false
cost:
  concurrency: []

benchmark:
  prompts: 2  # timed, and the size of every batch
  repeats: 3
  live_points: 2  # drawn anew in each repeat
  scale: 10  # memory is also watched with this many times the prompts, which the data must hold
