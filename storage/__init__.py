"""Geometry, file formats and finding cases. Readers report facts; they choose and resample nothing."""
