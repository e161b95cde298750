# @package _global_
# Replay repeats from near and far back, and time the adaptive builder on short and long texts.
study: long_context

long_context:
  budgets: [7, 16, 64]
  distances: [500, 30000]  # tokens from a passage to its repeat
  contexts: [2048, 131072]  # tokens before the rounds that are timed
  repeats: 5
