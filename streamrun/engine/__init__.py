"""One step, one training loop, and one pass for scoring and export."""
