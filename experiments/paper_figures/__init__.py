"""Redrawing a folder of results."""
