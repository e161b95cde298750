# @package _global_
# Judge a server's recording and recommend what to serve, with no model. See docs/recording.md.
defaults:
  - override /tree: recorded/served  # tree=NAME judges an estimate of another tree
  - _self_
study: diagnose

recording: null  # the folder of speculator_options.record

diagnose:
  trees: [chain, ddtree, adaptive]
  budgets: null  # null is 3, 7, 15, 31, 63 and the sizes that the server timed
  concurrency: null  # the loads that the table shows; null is 1, and the median and the peak of the recording
  estimate_tokens: 100000  # these trees are estimated on a random sample this large; null takes all
  report: true  # false leaves out report.html, the figures and the tables

sweep:
  served_chain: null  # the num_speculative_tokens of your own chain, to compare with; null is the whole block
