# @package _global_
# Distil a drafter for the target, or fine-tune the one in `init`. These values made the shipped one.
# A comment on `auto` gives its value for a new drafter, then for fine-tuning. docs/training.md has the rules.
study: train

train:
  sources: []  # {path, weight} for each prompt file
  recording: null  # a server's recording, in place of sources
  salted: false  # true also learns from rows of the sources that have a cache_salt
  prompts: 1536
  max_prompt_tokens: auto  # 192; 32768. Longer prompts are left out
  context_tokens: auto  # null; 4096. The drafter trains on this much of a prompt's end; null is all of it
  max_tokens: auto  # 256; 2048 for logged or recorded answers
  held_out: auto  # 0; a fifth of the prompts, up to 128. The accept length is measured on them
  test_sources: []  # more prompt files to measure on, such as those of another domain
  test_prompts: 64  # from each of them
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
  steps: auto  # 800; by the amount of text
  answers_per_step: 8
  rows_per_answer: 256
  # Rows per block, in turn. With causal layers a short block is the start of a long one, so most of the work
  # can go to the depths that most rounds reach. With two-way layers, use the block size alone.
  block_mix: auto  # [4, 6, 4, 8, 4, 6, 3, 16]; the block size if a layer is two-way
  weighting: auto  # decay; reach
  learning_rate: auto  # 0.012; 0.003
  weight_decay: 0.05
  # DFlash drafts only this many of the likeliest tokens; null drafts all.
  shortlist: auto  # 12288; that of `init`, if it has one, with the new texts' tokens
  save_every: 25
  seed: 0
