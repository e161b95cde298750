"""Distilling a block drafter: its start, loss, schedule, checkpoint and export."""
