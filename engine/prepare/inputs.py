"""A case's voxels, checked, and what plans and the cohort's profile need from them."""

from collections.abc import Mapping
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
from ...storage.grid import Box, widened
from ...storage.volume import Volume
from ...storage.zarr.spill import Spill, slabs
from ...storage.zarr.store import MAIN_LAYER
from ..hardware import each
from ..quality.reading import read_scan
from ..volumes.geometry import spacing_zyx
from ..volumes.masks import gather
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

    @staticmethod
    def load(
        scan: Scan,
        structures: Mapping[str, int],
        device: Device,
        digests: Digests,
        threads: int = 1,
        decoder: Decoder | None = None,
        task: str | None = None,
    ) -> "Inputs":
        """With a `decoder`, the scan and a label map stay on its GPU. Separate structures are merged on the host."""
        with decoding_with(decoder):
            checked = read_scan(scan, digests, threads, task)
        image, notes = checked.volume, [*scan.header()[1], *checked.notes]
        masks = (volume for mask in scan.masks for volume in mask.read(image.grid, digests))
        with decoding_with(None if any(mask.structures for mask in scan.masks) else decoder):
            layers = gather(masks, image.grid, structures, notes)
        return Inputs(scan.subject, image, layers, notes, device, checked.region)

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


def survey(inputs: Inputs) -> dict[str, Any]:
    """The case's spacing, and the histogram of its labelled voxels or, if it has none, of its body."""
    image, parts = inputs.device_image, []
    if inputs.layers:
        count = partial(_count_labelled, image, inputs.device_layers[MAIN_LAYER], inputs.device)
        parts = each(image, count, slabs(image))
    labelled, total = any(counts.size for _, counts in parts), Foreground("")
    for start, counts in parts if labelled else inputs.body_histogram():
        total.include(start, counts)
    spacing = spacing_zyx(inputs.image.grid).tolist()
    return {"spacing": spacing, "labelled": labelled, "histogram": encode_histogram(total.counts)}
