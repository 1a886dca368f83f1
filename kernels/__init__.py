"""Array kernels. Each takes 3-D NumPy or CuPy arrays and returns the same kind."""

from .body import body_box, body_mask
from .bridging import Link, audit_gaps, bridge_gaps
from .components import connected_components, measure_components
from .device import set_threads
from .distance import distance_transform, signed_distance
from .images import resample, sample_image
from .intensity import histogram, map_intensity
from .labels import resample_labels, sample_labels
from .morphology import ball_closing, ball_dilation, ball_erosion
from .regions import measure_labels
from .sampling import Sampling
from .surfaces import surface_mesh
from .thinning import skeletonize

__all__ = [
    "Link",
    "Sampling",
    "audit_gaps",
    "ball_closing",
    "ball_dilation",
    "ball_erosion",
    "body_box",
    "body_mask",
    "bridge_gaps",
    "connected_components",
    "distance_transform",
    "histogram",
    "map_intensity",
    "measure_components",
    "measure_labels",
    "resample",
    "resample_labels",
    "sample_image",
    "sample_labels",
    "set_threads",
    "signed_distance",
    "skeletonize",
    "surface_mesh",
]
