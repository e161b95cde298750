"""The studies that `python -m ddtree.run` dispatches to. Each has `run(cfg, folder)`."""
