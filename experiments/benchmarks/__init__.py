"""The studies that measure ddtree itself."""
