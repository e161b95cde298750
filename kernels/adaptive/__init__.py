"""The adaptive tree's search, and its choice of earlier text to search."""
