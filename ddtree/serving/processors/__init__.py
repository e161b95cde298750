"""What a request asks of its logits, applied to a tree: along each path where possible, else to a chain."""
