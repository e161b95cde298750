# @package _global_
# Fit the adaptive tree's head to a drafter.
study: fit

fit:
  sources: []  # {path, weight} for each prompt file; never those that you report on
  recording: null  # a server's recording, in place of sources; then no model is loaded
  prompts: 384  # the last are held out for the scorer, and the rest make the table
  max_prompt_tokens: 192
  max_tokens: 256
  answers: null  # the answers folder of a train run on the same sources, which saves generating them
  contexts: 150000  # rows of the table, about 18 bytes each
  held_out:
    - {prompts: 64, sampling: {temperature: 0.0, top_p: 1.0, top_k: 0}}
    - {prompts: 32, sampling: {temperature: 1.0, top_p: 1.0, top_k: 0}}
    - {prompts: 32, sampling: {temperature: 0.6, top_p: 0.95, top_k: 20}}
  steps: 2000
  shortlist: 64000  # tokens in shortlist.json, which makes drafting cheaper; null writes none
  seed: 0
