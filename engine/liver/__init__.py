"""The `liver` job, for one case."""
