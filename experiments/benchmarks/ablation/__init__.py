"""The adaptive tree and each of its ingredients against `ddtree`."""
