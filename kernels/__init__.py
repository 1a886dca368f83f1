"""Array kernels. Each takes NumPy arrays, CuPy arrays or torch tensors, and returns the same kind."""

from .backend.threads import set_threads
from .masks import body, components, distance, morphology, regions, surfaces
from .resampling import images, intensity, labels
from .resampling.sampling import Sampling
from .tensors import for_any_array
from .vessels import bridging, skeleton
from .vessels.bridging import Link

audit_gaps = for_any_array(bridging.audit_gaps, in_2d=False)
ball_closing = for_any_array(morphology.ball_closing)
ball_dilation = for_any_array(morphology.ball_dilation)
ball_erosion = for_any_array(morphology.ball_erosion)
body_box = for_any_array(body.body_box)
body_mask = for_any_array(body.body_mask)
bridge_gaps = for_any_array(bridging.bridge_gaps, in_2d=False)
connected_components = for_any_array(components.connected_components)
distance_transform = for_any_array(distance.distance_transform)
histogram = for_any_array(intensity.histogram, gives_voxels=False)
map_intensity = for_any_array(intensity.map_intensity)
measure_components = for_any_array(components.measure_components)
measure_labels = for_any_array(regions.measure_labels)
resample = for_any_array(images.resample)
resample_labels = for_any_array(labels.resample_labels)
sample_image = for_any_array(images.sample_image, in_2d=False)
sample_labels = for_any_array(labels.sample_labels, in_2d=False)
signed_distance = for_any_array(distance.signed_distance)
skeletonize = for_any_array(skeleton.skeletonize)
surface_mesh = for_any_array(surfaces.surface_mesh, gives_voxels=False, in_2d=False)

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
