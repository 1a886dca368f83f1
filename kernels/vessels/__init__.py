"""Vessel skeletons, and bridging the gaps in a vessel tree."""
