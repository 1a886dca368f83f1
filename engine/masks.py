"""Bring a scan's masks onto its grid, and into label layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..kernels import measure_labels, sample_labels
from ..kernels.teams import Array
from ..storage.cases import MaskVolume
from ..storage.errors import CaseError
from ..storage.grid import Box, Grid
from ..storage.store import MAIN_LAYER
from .geometry import sampling

ROUNDING_VOXELS = 0.25
"""A mask this close to its image's voxels, in units of the finest spacing, differs only by rounding."""


def align(mask: MaskVolume, image: Grid, notes: list[str]) -> tuple[Box, Array]:
    """The box of the image that a mask covers, and the mask's voxels in the image's axis order."""
    volume = mask.volume if mask.volume.grid == image else mask.volume.reorient(image.steps)
    grid, whole = volume.grid, tuple(slice(0, n) for n in image.shape)
    box = image.window(grid, ROUNDING_VOXELS * image.spacing.min())
    # Data sets without true origins give every file the same one, so there a smaller mask proves nothing.
    if box == whole or (box and not np.allclose(mask.volume.grid.origin, image.origin, atol=0.01)):
        return box or whole, np.ascontiguousarray(volume.array)
    apart = np.linalg.norm(grid.corners() - image.corners(), axis=1).max()
    coarser = np.maximum(grid.spacing, image.spacing)[np.not_equal(grid.shape, image.shape)]
    if not box and image.slices is None and coarser.size and apart <= np.linalg.norm(coarser) / 2 + 0.01:
        notes.append(f"{mask.subject} has another resolution ({grid.describe()}) and was put on the image's grid")
        return whole, sample_labels(volume.array, sampling(grid, image))
    cause = (
        f"the mask does not lie on its image (mask {grid.describe()}, image {image.describe()}, "
        f"corners up to {apart:.1f} mm apart)"
    )
    raise CaseError(mask.subject, cause, "Check that the two belong together, and save the mask on the image's grid.")


@dataclass(frozen=True)
class _Structure:
    value: int
    size: int
    box: Box
    packed: Array

    def voxels(self) -> Array:
        shape = [side.stop - side.start for side in self.box]
        return np.unpackbits(self.packed, count=int(np.prod(shape))).view(bool).reshape(shape)


def gather(masks: Iterable[MaskVolume], image: Grid, values: Mapping[str, int], notes: list[str]) -> dict[str, Array]:
    """Label layers on the image's grid. `values` numbers the structures that come as binary masks."""
    structures: list[_Structure] = []
    layers: dict[str, Array] = {}
    for mask in masks:
        box, array = align(mask, image, notes)
        notes += mask.notes
        if mask.structure is None:
            margins = [(side.start, n - side.stop) for side, n in zip(box, image.shape, strict=True)]
            return {MAIN_LAYER: array if array.shape == image.shape else np.pad(array, margins)}
        layers = layers or {MAIN_LAYER: np.zeros(image.shape, np.uint8 if max(values.values()) < 256 else np.uint16)}
        regions = measure_labels(array)
        if len(regions.present) > 1:
            cause = (
                f"it is named as one structure but holds several values ({', '.join(map(str, regions.present[:5]))})"
            )
            remedy = "Make it binary or, if it is a map of several classes, name it labels.nii.gz."
            raise CaseError(mask.subject, cause, remedy)
        if len(regions.present):
            inner = regions.box(regions.present)
            box = tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(box, inner, strict=True))
            structures.append(
                _Structure(values[mask.structure], int(regions.sizes.sum()), box, np.packbits(array[inner] != 0))
            )
    if covered := _paint(structures, layers):
        names = ", ".join(name for name, value in values.items() if value in covered)
        notes.append(f"structures overlap; the smaller is in the label map, and these are also stored whole: {names}")
    return layers


def _paint(structures: list[_Structure], layers: dict[str, Array]) -> set[int]:
    """Paint small structures over large ones. Those that lose voxels go whole into further layers."""
    structures = sorted(structures, key=lambda structure: (-structure.size, structure.value))
    covered: set[int] = set()
    for structure in structures:
        region, voxels = layers[MAIN_LAYER][structure.box], structure.voxels()
        beneath = region[voxels]
        covered |= set(np.unique(beneath[beneath != 0]).tolist()) - {structure.value}
        np.putmask(region, voxels, structure.value)
    for value in sorted(covered):
        parts = [structure for structure in structures if structure.value == value]
        spare = (layer for name, layer in layers.items() if name != MAIN_LAYER)
        home = next((layer for layer in spare if not any(layer[p.box][p.voxels()].any() for p in parts)), None)
        if home is None:
            home = layers[f"overlap_{len(layers)}"] = np.zeros_like(layers[MAIN_LAYER])
        for part in parts:
            np.putmask(home[part.box], part.voxels(), value)
    return covered
