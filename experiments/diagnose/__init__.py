"""The report and the recommendation from a recording, with no model."""
