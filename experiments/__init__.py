"""The studies that `python -m ddtree.run` dispatches to. harness/studies.py says how one is found."""
