"""Array kernels. Each takes 3-D NumPy or CuPy arrays and returns the same kind."""

from .backend.threads import set_threads
from .masks.body import body_box, body_mask
from .masks.components import connected_components, measure_components
from .masks.distance import distance_transform, signed_distance
from .masks.morphology import ball_closing, ball_dilation, ball_erosion
from .masks.regions import measure_labels
from .masks.surfaces import surface_mesh
from .resampling.images import resample, sample_image
from .resampling.intensity import histogram, map_intensity
from .resampling.labels import resample_labels, sample_labels
from .resampling.sampling import Sampling
from .vessels.bridging import Link, audit_gaps, bridge_gaps
from .vessels.skeleton import skeletonize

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
