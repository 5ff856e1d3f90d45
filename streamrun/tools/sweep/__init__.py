"""The `sweep` job: many runs of one config, side by side, ranked on validation."""
