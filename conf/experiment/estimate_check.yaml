# @package _global_
# Measure how close the estimates from a server's recording come to exact replay.
study: estimate_check

check:
  trees: [chain, fixed, ddtree, adaptive]
  budgets: [7, 15, 31, 63]
  served:  # the trees whose rounds' starts are kept
    - {name: chain, budget: 15}
    - {name: ddtree, budget: 15}
    - {name: ddtree, budget: 63}
    - {name: adaptive, budget: 15}
    - {name: adaptive, budget: 63}
