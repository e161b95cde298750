"""The GPU benchmark: kernels and whole rounds at real shapes, with random weights and no download."""
