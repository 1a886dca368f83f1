"""Bring a scan's masks onto its grid, and into label layers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...kernels import measure_labels, sample_labels
from ...kernels.backend.device import get_device, to_host
from ...kernels.backend.vocabulary import Array
from ...storage.cases import MaskVolume
from ...storage.errors import CaseError
from ...storage.grid import Box, Grid, placed, shape_of, whole, within
from ...storage.zarr.spill import allocate, discard, keep, slabs, split
from ...storage.zarr.store import MAIN_LAYER
from .resampling import resampled
from .verify_reader import verify_reader

ROUNDING_VOXELS = 0.25
"""A mask this close to its image's voxels, in units of the finest spacing, differs only by rounding."""


def align(mask: MaskVolume, image: Grid, notes: list[str]) -> tuple[Box, Array]:
    """The box of the image that a mask covers, and the mask's voxels in the image's axis order."""
    if mask.volume.spots:
        verify_reader(mask.volume, mask.subject, is_mask=True)
    volume, everything = mask.volume, whole(image.shape)
    grid = image if volume.grid == image else volume.grid.reorient(image.steps)
    box = image.window(grid, ROUNDING_VOXELS * image.spacing.min())
    if box != everything or grid != volume.grid:  # it may have to be rebuilt, which is done on the host
        volume = replace(volume, array=to_host(volume.array))
    # Data sets without true origins give every file the same one, so there a smaller mask proves nothing.
    if box == everything or (box and not np.allclose(volume.grid.origin, image.origin, atol=0.01)):
        if grid == volume.grid:
            return box or everything, volume.array
        return box or everything, _rebuilt(volume.array, grid.shape, lambda slab: volume.turned(slab, image.steps))
    apart = np.linalg.norm(grid.corners() - image.corners(), axis=1).max()
    coarser = np.maximum(grid.spacing, image.spacing)[np.not_equal(grid.shape, image.shape)]
    if not box and image.slices is None and coarser.size and apart <= np.linalg.norm(coarser) / 2 + 0.01:
        notes.append(f"{mask.subject} has another resolution ({grid.describe()}) and was put on the image's grid")
        cpu = get_device("cpu")
        return everything, _rebuilt(
            volume.array, image.shape, lambda s: resampled(volume, image.crop(s), sample_labels, cpu)
        )
    cause = (
        f"the mask does not lie on its image (mask {grid.describe()}, image {image.describe()}, "
        f"corners up to {apart:.1f} mm apart)"
    )
    raise CaseError(mask.subject, cause, "Check that the two belong together, and save the mask on the image's grid.")


def _rebuilt(source: Array, shape: tuple[int, ...], make: Callable[[Box], Array]) -> Array:
    out = allocate(shape, source.dtype)
    for slab in split(whole(shape)):
        out[slab] = make(slab)
    discard(source)
    return out


@dataclass(frozen=True)
class _Structure:
    """A structure, or its part in one slab."""

    value: int
    size: int
    """Of the whole structure."""
    box: Box
    packed: Array

    def voxels(self) -> Array:
        return np.unpackbits(self.packed[:], axis=2, count=shape_of(self.box)[2]).view(bool)

    def paint(self, layer: Array) -> set[int]:
        """Return the other structures that lose voxels."""
        region, voxels = layer[self.box], self.voxels()
        beneath = region[voxels]
        np.putmask(region, voxels, self.value)
        layer[self.box] = region
        return set(np.unique(beneath[beneath != 0]).tolist()) - {self.value}


def gather(masks: Iterable[MaskVolume], image: Grid, values: Mapping[str, int], notes: list[str]) -> dict[str, Array]:
    """Label layers on the image's grid. `values` numbers the structures that come as binary masks."""
    structures: list[_Structure] = []
    layers: dict[str, Array] = {}
    for mask in masks:
        box, array = align(mask, image, notes)
        notes += mask.notes
        if mask.structure is None:
            is_whole = array.shape == image.shape
            return {MAIN_LAYER: array if is_whole else _rebuilt(array, image.shape, partial(placed, array, box))}
        layers = layers or {MAIN_LAYER: allocate(image.shape, np.uint8 if max(values.values()) < 256 else np.uint16)}
        structures += _pack(mask.subject, values[mask.structure], box, array)
        discard(array)
    if covered := _paint(structures, layers):
        names = ", ".join(name for name, value in values.items() if value in covered)
        notes.append(f"structures overlap; the smaller is in the label map, and these are also stored whole: {names}")
    return layers


def _pack(subject: str, value: int, box: Box, array: Array) -> list[_Structure]:
    parts, found, size = [], set(), 0
    for slab in slabs(array):
        regions = measure_labels(voxels := array[slab])
        if len(regions.present):
            inner, size = regions.box(regions.present), size + int(regions.sizes.sum())
            found.update(regions.present.tolist())
            parts.append((within(box, within(slab, inner)), keep(np.packbits(voxels[inner] != 0, axis=2))))
    if len(found) > 1:
        cause = f"it is named as one structure but holds several values ({', '.join(map(str, sorted(found)[:5]))})"
        raise CaseError(subject, cause, "Make it binary or, if it is a map of several classes, name it labels.nii.gz.")
    return [_Structure(value, size, *part) for part in parts]


def _paint(structures: list[_Structure], layers: dict[str, Array]) -> set[int]:
    """Paint small structures over large ones. Those that lose voxels go whole into further layers."""
    structures = sorted(structures, key=lambda structure: (-structure.size, structure.value))
    covered = {value for structure in structures for value in structure.paint(layers[MAIN_LAYER])}
    for value in sorted(covered):
        parts = [structure for structure in structures if structure.value == value]
        spare = (layer for name, layer in layers.items() if name != MAIN_LAYER)
        home = next((layer for layer in spare if not any(layer[p.box][p.voxels()].any() for p in parts)), None)
        if home is None:
            home = layers[f"overlap_{len(layers)}"] = allocate(layers[MAIN_LAYER].shape, layers[MAIN_LAYER].dtype)
        for part in parts:
            part.paint(home)
    return covered
