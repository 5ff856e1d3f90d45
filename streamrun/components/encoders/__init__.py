"""Components that turn columns into tensors, once, before the first step."""
