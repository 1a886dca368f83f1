"""Write one stored case as the files of an export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...storage.files import Digests
from ...storage.formats import nifti
from ...storage.grid import Array, Box, shape_of
from ...storage.zarr.shards import Shards, read_array
from ...storage.zarr.store import MAIN_LAYER
from .case import StoredCase

Files = Mapping[str, str | int | None]
"""A case's files, relative to DEST, each with the layer that it holds. None is the image, and a number one channel."""


@dataclass
class Writer:
    """Writes the files of one case."""

    case: StoredCase
    files: Files
    path: Callable[[str], Path]
    """Where to write one of `files`. They are moved into DEST together once the case has been checked."""
    threads: int
    digests: Digests = field(default_factory=dict)
    correct: Callable[[Box, Array], Array] | None = None
    """Changes each slab of the main label layer on its way into a NIfTI file."""

    def array(self, layer: str | None, channel: int = 0) -> Array:
        return read_array(self.case.store.array_path(layer), self.digests, channel)

    def niftis(self, table: Array | None = None) -> None:
        """Write each of `files` that is a NIfTI file. With a `table`, labels are looked up in it."""
        for name, held in self.files.items():
            if name.endswith(".nii.gz"):
                layer, channel = (None, held) if isinstance(held, int) else (held, 0)
                slabs = self._slabs(layer, channel)
                slabs = slabs if table is None or layer is None else (table[slab] for slab in slabs)
                nifti.write_slabs(self.path(name), self.case.store.grid(), slabs, self.threads)

    def _slabs(self, layer: str | None, channel: int) -> Iterator[Array]:
        store, correct = self.case.store, self.correct if layer == MAIN_LAYER else None
        is_absent = correct and layer not in store.layers  # all its labels were drawn in the workspace
        shards = Shards(store.array_path(None if is_absent else layer), channel)
        for slab in shards.layout.slabs:
            voxels = np.zeros(shape_of(slab), np.uint8) if is_absent else shards.read(slab, self.digests)
            yield correct(slab, voxels) if correct else voxels


def channel_files(case: StoredCase, folder: str) -> Files:
    """The image as nnU-Net names it: a numbered file for each channel."""
    return {f"{folder}/{case.name}_{n:04}.nii.gz": n for n in range(len(case.channels))}


def nifti_files(case: StoredCase) -> Files:
    """The plain NIfTI export: a folder for each layer."""
    channels = channel_files(case, "images") if len(case.channels) > 1 else {}
    layers = [*[None] * (len(case.channels) == 1), *case.store.layers, *case.store.derived]
    plain = {None: "images", MAIN_LAYER: "labels"}
    return {**channels, **{f"{plain.get(k) or str(k).rpartition('/')[2]}/{case.name}.nii.gz": k for k in layers}}
