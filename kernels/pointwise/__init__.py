"""What treats each row on its own: norms, gates and the product with a weight."""
