"""Image pyramids and similarity measures for registration."""
