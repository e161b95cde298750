# @package _global_
# Distil a drafter for the target. These values made the shipped one.
study: train

train:
  sources: []  # {path, weight} for each prompt file
  prompts: 1536
  max_prompt_tokens: 192
  max_tokens: 256
  generation_batch: 64
  init: null  # a DFlash checkpoint to start from; its config then replaces `model`
  markov_head: null  # vanilla, gated or rnn trains DSpark
  markov_rank: null  # 256
  model:
    layers: 3
    heads: 8
    kv_heads: 8
    head_dim: 64
    mlp_size: 640
    window: 384  # causal sliding layers; null makes them full and two-way
    block_size: 16
    rope_theta: 10000.0
    taps: [1, 9, 17, 23, 28]
    mask_token_id: 16  # a token that the target's text never holds
  steps: 800
  answers_per_step: 8
  rows_per_answer: 256
  # Rows per block, in turn. With causal layers a short block is the start of a long one, so most of the work
  # can go to the depths that most rounds reach. With two-way layers, use the block size alone.
  block_mix: [4, 6, 4, 8, 4, 6, 3, 16]
  learning_rate: 0.012
  weight_decay: 0.05
  shortlist: 12288  # DFlash drafts only this many of the likeliest tokens; null drafts all
  save_every: 25
  seed: 0
