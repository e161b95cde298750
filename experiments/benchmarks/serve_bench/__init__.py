"""The speed of a vLLM server with each speculative method."""
