"""Decoding and encoding on a GPU, so that voxels cross the bus compressed."""
