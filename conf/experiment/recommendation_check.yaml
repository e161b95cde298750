# @package _global_
# Sweep, then time the recommended setting live against others.
defaults: [sweep, _self_]
study: recommendation_check

check:
  prompts: 3  # for each request that runs at once
  rivals: 3  # other budgets, beside plain decoding and each tree's best setting
  repeats: 3
