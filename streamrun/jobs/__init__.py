"""What the commands do: build an experiment, train it, resume it and predict with it."""
