"""Distilling a block drafter from a target's own answers."""
