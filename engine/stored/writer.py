"""Write one stored case as the files of an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...storage.files import Digests
from ...storage.formats import nifti
from ...storage.grid import Array
from ...storage.zarr.shards import Shards, read_array
from ...storage.zarr.store import MAIN_LAYER
from .case import StoredCase

Files = Mapping[str, str | None]
"""A case's files, relative to DEST, each with the layer that it holds. None is the image."""


@dataclass
class Writer:
    """Writes the files of one case."""

    case: StoredCase
    files: Files
    path: Callable[[str], Path]
    """Where to write one of `files`. They are moved into DEST together once the case has been checked."""
    threads: int
    digests: Digests = field(default_factory=dict)

    def array(self, layer: str | None) -> Array:
        return read_array(self.case.store.array_path(layer), self.digests)

    def niftis(self, table: Array | None = None) -> None:
        """Write each of `files` that is a NIfTI file. With a `table`, labels are looked up in it."""
        for name, layer in self.files.items():
            if name.endswith(".nii.gz"):
                shards = Shards(self.case.store.array_path(layer))
                slabs = (shards.read(slab, self.digests) for slab in shards.layout.slabs)
                slabs = slabs if table is None or layer is None else (table[slab] for slab in slabs)
                nifti.write_slabs(self.path(name), self.case.store.grid(layer), slabs, self.threads)


def nifti_files(case: StoredCase) -> Files:
    """The plain NIfTI export: a folder for each layer."""
    layers = [*[None] * case.store.has_image, *case.store.layers, *case.store.derived]
    plain = {None: "images", MAIN_LAYER: "labels"}
    return {f"{plain.get(k) or str(k).rpartition('/')[2]}/{case.name}.nii.gz": k for k in layers}
