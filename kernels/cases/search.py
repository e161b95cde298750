"""Cases of the sampling kernels and of the adaptive search."""
