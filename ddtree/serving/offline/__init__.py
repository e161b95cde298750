"""vLLM engines that ddtree starts itself, to record and to time steps. docs/experiments.md describes them.

`launch` and `client` run in the caller's process, and import vLLM only when an engine starts. The other
modules run in vLLM's workers, which may be other processes or other machines.
"""
