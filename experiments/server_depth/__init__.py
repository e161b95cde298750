"""Acceptance versus depth from a running server's counters."""
