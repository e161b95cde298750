"""Fitting the adaptive tree's head to a drafter, whose own weights stay as they are."""
