"""The time of a decode step in vLLM with each speculative method, on random weights."""
