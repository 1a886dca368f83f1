"""The stored form of a case: sharded OME-Zarr arrays and their metadata."""
