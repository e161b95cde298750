"""The main job: the chosen tree beside its baselines."""
