"""A server's recording of its own traffic. docs/recording.md describes it.

Only `recorder` imports vLLM. `ddtree.recordings.served` has the files' format, and reads them.
"""
