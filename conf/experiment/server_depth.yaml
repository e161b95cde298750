# @package _global_
# Judge a server's drafter from its counters, and forecast a tree's gain or prove it. See docs/cliff.md.
study: server_depth

server:
  metrics: null  # a vLLM server's address, its log, or a saved copy of its /metrics page
  seconds: 0  # count only the rounds of the next so many seconds; 0 counts all since it started
  tree: null  # whether it drafts trees; null reads ddtree's series, or else guesses from the drafts' length
  survival: null  # in place of metrics: the shares of rounds that accept at least 1, 2, ... drafted tokens
  rounds: null  # how many rounds those shares are of
  histogram: null  # or the counts of rounds that accept exactly 0, 1, ... drafted tokens, as SGLang gives them
  costs: null  # a CSV of your own step times; null takes an H200's at Qwen3.6-27B's shapes
