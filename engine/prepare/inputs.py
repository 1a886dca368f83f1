"""A case's voxels, checked, and what plans and the cohort's profile need from them."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...kernels import histogram, measure_labels
from ...kernels.backend.device import Device
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.body import CLOSING_REACH, closed_body, large_box, tissue
from ...kernels.masks.regions import Regions
from ...kernels.masks.stitching import Piece, pool, stitch
from ...kernels.resampling.intensity import occupied
from ...storage.cases import Scan
from ...storage.decoder import Decoder, decoding_with
from ...storage.files import Digests
from ...storage.grid import Box, Grid, whole, widened
from ...storage.volume import Volume
from ...storage.zarr.spill import Spill, slabs
from ...storage.zarr.store import MAIN_LAYER
from ..hardware import each
from ..quality.reading import read_scan
from ..volumes.geometry import spacing_zyx
from .intensity import Foreground, encode_histogram


@dataclass
class Inputs:
    """The arrays are all spilled, or else each is in memory or on the GPU that decoded it."""

    subject: str
    image: Volume
    layers: dict[str, Array]
    """Label maps on the image's grid."""
    notes: list[str]
    device: Device
    region: str = ""
    """The parts of the body that the scan shows."""
    crop_box: Box | None = None
    """The box around the labels of --crop-to."""
    merged_sizes: dict[int, int] | None = None
    """If its label map was renumbered: the voxels that each class should have, summed from those of its parts."""

    @staticmethod
    def load(
        scan: Scan, device: Device, digests: Digests, threads: int, decoder: Decoder | None, task: str | None
    ) -> "Inputs":
        """The scan without its labels. With a `decoder`, it stays on that GPU."""
        with decoding_with(decoder):
            checked = read_scan(scan, digests, threads, task)
        return Inputs(scan.subject, checked.volume, {}, [*scan.header()[1], *checked.notes], device, checked.region)

    @property
    def is_spilled(self) -> bool:
        return isinstance(self.image.array, Spill)

    @cached_property
    def device_image(self) -> Array:
        """A spilled array stays where it is, and goes to the device a part at a time."""
        return self.image.array if self.is_spilled else self.device.xp.asarray(self.image.array)

    @cached_property
    def device_layers(self) -> dict[str, Array]:
        return {name: a if self.is_spilled else self.device.xp.asarray(a) for name, a in self.layers.items()}

    @cached_property
    def regions(self) -> dict[str, Regions]:
        return {
            name: pool(each(layer, partial(_measure, layer, self.device), slabs(layer)))
            for name, layer in self.device_layers.items()
        }

    def body_box(self) -> Box | None:
        return large_box(self._tissue(1)[1])

    def body_histogram(self) -> list[tuple[int, Array]]:
        (numbers, regions), image = self._tissue(CLOSING_REACH), self.device_image
        chosen = [np.flatnonzero(own == regions.sizes.argmax()) for own in numbers]
        return each(image, partial(_count_body, image, self.device), list(zip(slabs(image), chosen, strict=True)))

    def _tissue(self, margin: int) -> tuple[list[Array], Regions]:
        image = self.device_image
        return stitch(each(image, partial(_find_tissue, image, self.device, margin), slabs(image)))


def _measure(layer: Array, device: Device, slab: Box) -> tuple[int, Regions]:
    regions = measure_labels(device.xp.asarray(layer[slab]))
    used = int(regions.present.max(initial=0)) + 1
    return slab[0].start, Regions(regions.sizes[:used], regions.starts[:used], regions.stops[:used])


def _find_tissue(image: Array, device: Device, margin: int, slab: Box) -> Piece:
    box = widened(slab, margin, image.shape)
    return Piece.of(tissue(device.xp.asarray(image[box])), slab[0], margin, image.shape[0])


def _count_body(image: Array, device: Device, task: tuple[Box, Array]) -> tuple[int, Array]:
    slab, numbers = task
    box = widened(slab, CLOSING_REACH, image.shape)
    hu, own = device.xp.asarray(image[box]), slice(slab[0].start - box[0].start, slab[0].stop - box[0].start)
    body = closed_body(tissue(hu), numbers)
    return occupied(histogram(hu[own], body.crop((own, *slab[1:]))))


def _count_labelled(image: Array, labels: Array, device: Device, slab: Box) -> tuple[int, Array]:
    return occupied(histogram(device.xp.asarray(image[slab]), device.xp.asarray(labels[slab])))


def with_margin(box: Box, grid: Grid, margin: float) -> Box:
    """A box of a grid, widened by at least `margin` mm on every side as far as the grid reaches."""
    voxels = np.ceil(margin / grid.spacing - 1e-6).astype(int).tolist()
    return tuple(widened((side,), n, (size,))[0] for side, n, size in zip(box, voxels, grid.shape, strict=True))


def geometry_facts(grid: Grid) -> dict[str, Any]:
    """What the rules for the cohort's spacing need of one scan, along z, y and x."""
    return {"spacing": spacing_zyx(grid).tolist(), "shape": [grid.shape[axis] for axis in grid.axes_along()[0]]}


def survey(inputs: Inputs, margin: float) -> dict[str, Any]:
    """The case's spacing, and the histogram of its labelled voxels within the crop or, if it has none, of its body."""
    image, grid, parts = inputs.device_image, inputs.image.grid, []
    if inputs.layers:
        count = partial(_count_labelled, image, inputs.device_layers[MAIN_LAYER], inputs.device)
        box = with_margin(inputs.crop_box, grid, margin) if inputs.crop_box else whole(grid.shape)
        parts = each(image, count, slabs(image, box))
    labelled, total = any(counts.size for _, counts in parts), Foreground("")
    for start, counts in parts if labelled else inputs.body_histogram():
        total.include(start, counts)
    return geometry_facts(grid) | {"labelled": labelled, "histogram": encode_histogram(total.counts)}
