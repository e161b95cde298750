"""The work of one round at real shapes, counted on the meta device."""
