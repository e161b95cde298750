# @package _global_
# Judge and draw acceptance versus depth from a vLLM server's metrics, whatever its method.
study: server_depth

server:
  metrics: null  # the server's address, or a saved copy of its /metrics page
  seconds: 0  # count only the rounds of the next so many seconds; 0 counts all since it started
  tree: null  # whether it drafts trees, which its counters don't say; null guesses from how many tokens it drafts
