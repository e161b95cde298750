"""Where a study of one's own gets its models."""

from ddtree.experiments.record.models import lazy_models

__all__ = ["lazy_models"]
