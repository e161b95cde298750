# @package _global_
# Fit the shipped drafter's head again, in many hours on a CPU. Its card says where the four files come from.
defaults: [fit, _self_]
study: fit

fit:
  sources:
    - {path: own.jsonl, weight: 10}
    - {path: train.jsonl, weight: 5}
    - {path: codegen-instruct.json, weight: 3.5}
    - {path: roleplay-instruct.json, weight: 1.5}
  prompts: 21121
  contexts: 260000
  held_out:
    - {prompts: 192, sampling: {temperature: 0.0, top_p: 1.0, top_k: 0}}
    - {prompts: 32, sampling: {temperature: 1.0, top_p: 1.0, top_k: 0}}
    - {prompts: 96, sampling: {temperature: 0.6, top_p: 0.95, top_k: 20}}
  steps: 6000
  adapter: {passes: 2, tokens: 16384}
  shortlist: null
