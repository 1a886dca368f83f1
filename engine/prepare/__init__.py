"""The `prepare` job: a scan to a cropped, resampled, normalised volume with its labels."""
