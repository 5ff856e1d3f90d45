"""From encoded splits to batches: which rows each holds, and how they reach the device."""
