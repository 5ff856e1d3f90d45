"""The `report` job: one HTML page about some runs, which needs no other file and no network."""
