# @package _global_
# Fit the adaptive tree's head to a drafter.
study: fit

fit:
  sources: []  # {path, weight} for each prompt file; never those that you report on
  recording: null  # a server's recording, in place of sources; then no model is loaded
  salted: false  # true also learns from rows that have a cache_salt
  prompts: 384  # the last are held out for the scorer, and the rest make the table and the adapter
  max_prompt_tokens: 192
  max_tokens: 256
  temperature: 0.6  # of the answers that the table and the adapter learn from
  answers: null  # the answers folder of a train run on the same sources, which saves generating them
  contexts: 150000  # rows of the table, about 16 bytes each
  earlier_head: null  # a head for the same target, whose table's counts are added to the new ones
  held_out:
    - {prompts: 64, sampling: {temperature: 0.0, top_p: 1.0, top_k: 0}}
    - {prompts: 32, sampling: {temperature: 1.0, top_p: 1.0, top_k: 0}}
    - {prompts: 32, sampling: {temperature: 0.6, top_p: 0.95, top_k: 20}}
  steps: 2000
  adapter:
    passes: 3  # over the drafts; 0 fits no adapter
    stride: 3  # it learns from the draft at one position in this many
    tokens: 32768  # that get a vector of their own, most of them of 136 bytes
  shortlist: 64000  # tokens in shortlist.json, which makes drafting cheaper; null writes none
  seed: 0

sweep:
  served_chain: null  # the num_speculative_tokens of your own chain, to compare with; null is the whole block
