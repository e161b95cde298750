"""A sweep once it has its traces: each prompt's counts, their merged result, and its folder read back."""
