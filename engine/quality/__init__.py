"""Reading a scan, and refusing voxels that are damaged, not in HU, or of another part of the body."""
