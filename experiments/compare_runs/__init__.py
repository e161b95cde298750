"""Runs or sweeps side by side."""
