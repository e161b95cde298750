# @package _global_
# Sweep, then time the recommended setting live against others.
defaults: [sweep, _self_]
study: recommendation_check

check:
  prompts: 3  # for each request that runs at once
  rivals: 4  # beside plain decoding and the longest chain
  repeats: 3
