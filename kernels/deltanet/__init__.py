"""Gated DeltaNet over a tree, and the commit of its accepted path."""
