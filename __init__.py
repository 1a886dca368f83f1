"""CT scans to verified, chunked Zarr, on CPU and CUDA.

`ctprep.jobs` runs jobs over many cases and opens their results. `ctprep.kernels` holds the array functions.
"""

__version__ = "0.2.0"
