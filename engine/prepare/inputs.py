"""A case's voxels in memory, checked, and what the cohort's profile needs from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...kernels import histogram, measure_labels
from ...kernels.bits import Bits
from ...kernels.body import Body
from ...kernels.device import Device
from ...kernels.regions import Regions
from ...kernels.teams import Array
from ...storage.cases import Scan
from ...storage.files import Digests
from ...storage.store import MAIN_LAYER
from ...storage.volume import Volume
from ..geometry import spacing_zyx
from ..masks import gather
from ..quality import check_hu
from .intensity import encode_histogram


@dataclass
class Inputs:
    subject: str
    image: Volume
    layers: dict[str, Array]
    """Label maps on the image's grid."""
    notes: list[str]
    device: Device

    @staticmethod
    def load(scan: Scan, structures: Mapping[str, int], device: Device, digests: Digests, threads: int = 1) -> "Inputs":
        notes = list(scan.header()[1])
        image = scan.read(digests, threads)
        check_hu(image.array, scan.subject)
        masks = (volume for mask in scan.masks for volume in mask.read(image.grid, digests))
        return Inputs(scan.subject, image, gather(masks, image.grid, structures, notes), notes, device)

    @cached_property
    def device_image(self) -> Array:
        return self.device.xp.asarray(self.image.array)

    @cached_property
    def device_layers(self) -> dict[str, Array]:
        return {name: self.device.xp.asarray(layer) for name, layer in self.layers.items()}

    @cached_property
    def regions(self) -> dict[str, Regions]:
        return {name: measure_labels(layer) for name, layer in self.device_layers.items()}


def survey(inputs: Inputs) -> dict[str, Any]:
    """The case's spacing, and the histogram of its labelled voxels or, if it has none, of its body."""
    counts = None
    if inputs.layers:
        counts = histogram(inputs.device_image, Bits.of(inputs.device_layers[MAIN_LAYER]))
    labelled = counts is not None and bool(counts.any())
    if counts is None or not labelled:
        counts = histogram(inputs.device_image, Body.of(inputs.device_image).mask())
    spacing = spacing_zyx(inputs.image.grid).tolist()
    return {"spacing": spacing, "labelled": labelled, "histogram": encode_histogram(counts)}
