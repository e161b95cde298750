"""A server's recording of its own traffic. docs/recording.md describes it.

Only `recorder` imports vLLM, so any machine can read the files.
"""
