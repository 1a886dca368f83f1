"""Search for the resection surface that keeps the margin at the least cost."""
