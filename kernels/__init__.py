"""Array kernels. Each takes 3-D NumPy or CuPy arrays and returns the same kind."""

from .body import body_box, body_mask
from .components import connected_components
from .device import set_threads
from .images import resample, sample_image
from .intensity import histogram, map_intensity
from .labels import resample_labels, sample_labels
from .regions import measure_labels
from .sampling import Sampling

__all__ = [
    "Sampling",
    "body_box",
    "body_mask",
    "connected_components",
    "histogram",
    "map_intensity",
    "measure_labels",
    "resample",
    "resample_labels",
    "sample_image",
    "sample_labels",
    "set_threads",
]
