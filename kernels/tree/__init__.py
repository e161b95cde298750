"""Building a tree from a lattice, and walking it to the accepted path."""
