"""A stored case in memory, with its saved corrections: what the workspace shows and edits."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.errors import UsageError
from ...storage.grid import Array, Box, Grid, shape_of
from ...storage.volume import Volume
from ...storage.zarr.shards import Shards, read_array
from ...storage.zarr.store import MAIN_LAYER, Channel, Store
from ..liver.review.meshes import COLOURS, LINKS
from ..liver.structures import VESSELS, mended
from ..records import CaseRecords
from .applying import Corrector, Structure
from .saved import Applied, Corrections

MOST_HELD_VOXELS = 2**28
"""A larger case stays on the disk, and each plane is read from there."""
_TRIES = 3

Voxels = Array | Shards
"""Indexed by a box."""


@dataclass(frozen=True)
class Picture:
    """One channel of the scan. Indexed by a box, it gives the source's values, such as HU."""

    stored: Voxels
    channel: Channel

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def __getitem__(self, box: Box) -> Array:
        if not self.channel.knots:
            return self.stored[box]
        source, values = np.transpose(self.channel.knots)
        return np.interp(self.stored[box], values, source).astype(np.float32)


@dataclass(frozen=True)
class OpenCase:
    """Its masks are as they were last saved, even while its store and records are still being made again."""

    store: Store
    records: CaseRecords
    seal: str
    corrections: Corrections
    grid: Grid
    pictures: list[Picture]
    layers: dict[str, Voxels]
    structures: list[Structure]
    """Everything that is drawn, a later one over an earlier one."""
    editable: list[str]
    """The layers that a user may change."""

    @staticmethod
    def read(store: Store, corrections: Corrections, corrector: Corrector | None) -> "OpenCase":
        """Without a `corrector`, the classes of the main layer are shown, and nothing can be changed."""
        for _ in range(_TRIES):
            case = _read(store, corrections, corrector)
            if CaseRecords.read(store)[1] == case.seal:  # else a run replaced it meanwhile
                return case
        raise UsageError(f"{store.path.name} is being replaced. Open it again in a moment.")

    def layer(self, name: str, box: Box) -> Array:
        """Part of a label layer, which must not be changed. One that the case lacks is empty."""
        return self.layers[name][box] if name in self.layers else np.zeros(shape_of(box), np.uint8)

    def structure(self, name: str) -> Structure:
        """A structure that can be edited."""
        known = {own.name: own for own in self.structures if own.layers[0] in self.editable}
        if name not in known:
            remedy = f"Choose from {', '.join(known)}." if known else "Only those of prepare and liver can be."
            raise UsageError(f"{name[:40]!r} is not a mask that can be edited here. {remedy}")
        return known[name]

    @cached_property
    def results(self) -> dict[str, Any]:
        """What the job recorded, such as "lesions" and "links"."""
        return self.records.execution.details


@dataclass(frozen=True)
class _Links:
    """The voxels that bridging added to any vessel."""

    pairs: list[tuple[Voxels, Voxels]]

    def __getitem__(self, box: Box) -> Array:
        return np.logical_or.reduce([after[box] > before[box] for before, after in self.pairs]).view(np.uint8)


@dataclass(frozen=True)
class _Turned:
    """An array whose axes a plug-in's job has not stored as superior, posterior and left, seen as if it had."""

    volume: Volume
    shape: tuple[int, ...]

    def __getitem__(self, box: Box) -> Array:
        return np.ascontiguousarray(self.volume.turned(box))


def _read(store: Store, corrections: Corrections, corrector: Corrector | None) -> OpenCase:
    (records, seal), own_grid = CaseRecords.read(store), store.grid()
    is_upright = own_grid.axes_along() == ([0, 1, 2], [False] * 3)
    grid, corrector = (own_grid, corrector) if is_upright else (own_grid.reorient(), None)

    def voxels(path: Path, channel: int = 0) -> Voxels:
        stored = read_array(path, {}, channel) if grid.voxels <= MOST_HELD_VOXELS else Shards(path, channel)
        return stored if grid == own_grid else _Turned(Volume(stored, own_grid), grid.shape)  # type: ignore

    pictures = [Picture(voxels(store.array_path(), n), channel) for n, channel in enumerate(store.channels)]
    layers: dict[str, Any] = {name: voxels(store.array_path(name)) for name in store.layers}
    structures = corrector.structures(store) if corrector else _classes(store)
    if pairs := [(layers[name], layers[mended(name)]) for name in VESSELS if mended(name) in layers]:
        layers[LINKS], structures = _Links(pairs), [*structures, Structure(LINKS, COLOURS[LINKS], 1, (LINKS,))]
    if corrections.number > Applied.of(records).version:
        saved = {name: voxels(path) for name, path in corrections.layers.items()}
        layers |= {name: array for name, array in saved.items() if array.shape == grid.shape}
    editable = corrector.editable(store) if corrector else []
    return OpenCase(store, records, seal, corrections, grid, pictures, layers, structures, editable)


def _classes(store: Store) -> list[Structure]:
    if MAIN_LAYER not in store.layers:
        return []
    colours = store.colours(MAIN_LAYER)
    return [Structure(name, colours[value], value, (MAIN_LAYER,)) for value, name in store.classes(MAIN_LAYER).items()]
