"""Run a segmentation model, such as VISTA3D or TotalSegmentator, on scans that have no masks."""
