# @package _global_
# The adaptive tree against ddtree, by replay. With fit.sources, each ingredient is also fitted alone.
defaults: [fit, _self_]
study: ablation

ablation:
  budgets: [16, 64]  # the ingredients use the first
  ingredient_limit: 16  # prompts per data set
  samplings:
    - {name: greedy, limit: null, ingredients: true, sampling: {temperature: 0.0}}
    - {name: temperature 1, limit: 16, ingredients: true, sampling: {temperature: 1.0}}
    - {name: temperature 0.6, limit: 16, ingredients: false, sampling: {temperature: 0.6, top_p: 0.95, top_k: 20}}
