"""What `make gpu-check` measures. It needs a GPU, and no data."""
