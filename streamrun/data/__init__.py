"""Data sets: their sources, splits, columns and cells."""
