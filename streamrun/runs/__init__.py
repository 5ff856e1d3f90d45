"""The run directory, and the jobs that fill and read it."""
