"""From YAML to a typed experiment, with file and line for every value."""
