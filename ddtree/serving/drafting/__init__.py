"""From the target's taps to each request's next tree."""
