"""Distilling a drafter from a target's answers, and fitting the adaptive tree's head to one."""
