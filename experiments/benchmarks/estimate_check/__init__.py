"""The error of the accept lengths that a diagnosis estimates from a server's recording."""
