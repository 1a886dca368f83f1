"""The `register` job, for one case."""
