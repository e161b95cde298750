"""Fitting the parts of an adaptive head: its adapter and its scorer."""
