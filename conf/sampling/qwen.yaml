# Qwen's recommended sampling.
defaults:
  - greedy
  - _self_

temperature: 0.6
top_p: 0.95
top_k: 20
