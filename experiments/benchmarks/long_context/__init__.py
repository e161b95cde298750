"""The adaptive tree on long requests: repeats from far back, and what a build costs."""
