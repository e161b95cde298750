"""The target's pass over the trees, its draws, and the commit of the accepted paths."""
