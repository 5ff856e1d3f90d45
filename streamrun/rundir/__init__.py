"""The files of a run. It takes plain values, and imports no engine."""
