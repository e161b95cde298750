# @package _global_
# Overlay finished runs, sweeps and diagnoses, with paired intervals where their prompts match. See docs/cliff.md.
study: compare_runs

runs: []  # their folders; each is compared with the first
