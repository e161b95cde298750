"""What happens once, as a server starts: its config, the checks, graph capture and the timing of steps."""
