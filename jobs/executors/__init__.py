"""Where cases run: in this process, on Dask or on Slurm."""
