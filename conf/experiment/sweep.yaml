# @package _global_
# Replay many trees, diagnose the configured one by depth, and recommend what to serve. See docs/cliff.md.
study: sweep

sweep:
  trees: [chain, ddtree, "${tree.name}"]
  budgets: [1, 3, 7, 15, 31, 63]  # with the root, these fill the tiles of a matrix product
  widths: [2, 4, 8, null]  # null is the tree's own
  block_sizes: [4, 8, null]  # null is the drafter's own
  served_chain: null  # the num_speculative_tokens that you serve today; null is the longest chain swept
  shards: 1
  shard: 0  # takes prompts shard, shard + shards, ...
  report: true  # false leaves out report.html, the figures and the tables

cost:
  concurrency: null  # requests at once; null is [1] on a CPU and [1, 8, 32] on a GPU; [] measures nothing
  contexts: null  # null is the median length of the run's texts
  repeats: 5
