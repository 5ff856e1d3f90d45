"""The `init` job: looks at a file, and writes a config that trains on it."""
