"""How many rows each request gets in a step."""
