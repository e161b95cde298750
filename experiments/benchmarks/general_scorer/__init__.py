"""Fitting the general scorer, and judging it on pairs that it was not fitted on."""
