"""Peak memory with long prompts: beside short ones, and when recording."""
