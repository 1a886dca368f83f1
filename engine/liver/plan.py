"""The plan for measuring one case, and the memory that it needs."""

import math

from pydantic import BaseModel, ConfigDict

from ...storage.files import digest
from ...storage.grid import Box, Grid, shape_of, whole
from ...storage.zarr.spill import SLAB_VOXELS
from ..hardware import PROCESS_BYTES
from ..volumes.meshes import BYTES_PER_FACE, MOST_FACES, count_faces
from .inputs import Inputs
from .options import Options
from .structures import VESSELS

_BOX_SHARE = 0.4
"""Before the masks are read, their bounding box is assumed to be at most this share of the scan."""


class Plan(BaseModel):
    """Every decision about one case. Execution and replay need only this and the input."""

    model_config = ConfigDict(frozen=True)

    source: Grid
    target: Grid
    """The source's own voxels, with the axes z, y, x in LPS."""
    kept: tuple[tuple[int, int], ...]
    """The start and stop, on each target axis, of the box that holds every mask."""
    structures: tuple[str, ...]
    bridged: tuple[str, ...]
    """The vessels to mend, in order: a later one avoids the links of an earlier one."""
    min_lesion_voxels: int
    has_image: bool
    review: bool
    meshed: tuple[str, ...]
    """The structures that are smooth enough to mesh."""
    faces: int
    """The approximate number of voxel faces on their surfaces, which predicts the memory for meshing."""
    predicted: str
    """If a model made the masks, their digest. A replay must get the same masks from it."""

    @property
    def box(self) -> Box:
        return tuple(slice(*ends) for ends in self.kept)

    @property
    def planes(self) -> Box:
        """The whole slices that the box lies in."""
        return (self.box[0], *whole(self.target.shape[1:]))


def peak_bytes(source: Grid, box: Box | None = None, faces: int = 0) -> int:
    """A worker's peak memory: a float32 scan and two whole layers, plus the masks in `box` and their meshes."""
    spanned = math.prod(shape_of(box)) if box else _BOX_SHARE * source.voxels
    return PROCESS_BYTES + 6 * source.voxels + _box_bytes(spanned, faces)


def spilled_bytes(box: Box | None = None, faces: int = 0) -> int:
    """As `peak_bytes`, if the scan is kept on disk and only one slab of it is in memory."""
    return PROCESS_BYTES + 8 * SLAB_VOXELS + _box_bytes(math.prod(shape_of(box)) if box else 0, faces)


def _box_bytes(spanned: float, faces: int) -> int:
    return int(max(28 * spanned, 16 * spanned + BYTES_PER_FACE * faces))


def predicted(inputs: Inputs) -> str:
    """The digest of the masks if a model made them, or else ""."""
    if not inputs.segmenter:
        return ""
    return digest(repr([inputs.box, *((name, digest(mask.data)) for name, mask in inputs.masks.items())]))


def resolve(options: Options, inputs: Inputs) -> Plan:
    source = inputs.grid
    kept = []
    for axis, is_flipped in zip(*source.axes_along(), strict=True):
        side, size = inputs.box[axis], source.shape[axis]
        kept.append((size - side.stop, size - side.start) if is_flipped else (side.start, side.stop))
    faces = {name: count_faces(mask) for name, mask in inputs.masks.items() if options.review}
    faces = {name: count for name, count in faces.items() if count <= MOST_FACES}
    return Plan(
        source=source,
        target=source.reorient(),
        kept=tuple(kept),
        structures=tuple(inputs.masks),
        bridged=tuple(name for name in VESSELS if name in inputs.masks and options.bridging),
        min_lesion_voxels=options.min_lesion_voxels,
        has_image=inputs.image is not None,
        review=options.review,
        meshed=tuple(faces),
        faces=sum(faces.values()),
        predicted=predicted(inputs),
    )
