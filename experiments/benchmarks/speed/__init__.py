"""The speed benchmark: our engine beside its peers, on the clock."""
