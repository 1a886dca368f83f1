"""Resampling of images and label maps, HU maps and histograms."""
