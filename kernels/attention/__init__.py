"""Tree attention over a paged cache, and the kernels that write to that cache."""
