"""What every kind of job does with volumes: grids, resampling, masks, quality checks, meshes and previews."""
