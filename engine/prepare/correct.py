"""Put the labels that a user has corrected into a prepared case, and derive its maps again."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels import measure_labels
from ...storage.files import Digests
from ...storage.grid import Array, corner
from ...storage.zarr.shards import Shards, write_shard
from ...storage.zarr.store import MAIN_LAYER, Store, colour
from ..corrections.applying import Corrected, Corrector, Structure
from ..corrections.saved import Corrections
from ..hardware import Hardware
from ..records import CaseRecords
from ..volumes.reference import require, verifying
from . import anchors
from .derive import derive
from .labels import LACKS
from .recipe import Recipe
from .verify_derived import verify_derived


@dataclass(frozen=True)
class LabelCorrector(Corrector):
    recipe: Recipe
    hardware: Hardware
    seen: Mapping[int, str] = field(default_factory=dict)
    """Classes of other cases, which the recipe does not list if they have no names."""

    def _names(self, store: Store) -> dict[int, str]:
        own = {value: name for layer in store.layers for value, name in store.classes(layer).items()}
        return dict(sorted(({**self.seen} | self.recipe.classes | own).items())) or {1: "1"}

    def structures(self, store: Store) -> list[Structure]:
        """The cohort's classes. One that others cover also has a layer of its own."""
        homes = {value: layer for layer in store.layers for value in store.classes(layer)}
        return [
            Structure(name, (*colour(value)[:3],), value, (*dict.fromkeys([MAIN_LAYER, homes.get(value, MAIN_LAYER)]),))
            for value, name in self._names(store).items()
        ]

    def editable(self, store: Store) -> list[str]:
        return list(dict.fromkeys([MAIN_LAYER, *store.layers]))

    def recompute(self, old: Store, records: CaseRecords, corrections: Corrections, new: Store) -> Corrected:
        def replaced(folder: str, _: list[str]) -> list[str]:
            return ["labels", "derived", "records"] if folder == str(old.path) else []

        shutil.copytree(old.path, new.path, ignore=replaced)
        paths = {layer: old.array_path(layer) for layer in old.layers} | corrections.layers
        digests, names, before = Digests(), self._names(old), records.execution.details.get("labels", {})
        labels = {
            layer: self._write(Shards(path), new, layer, names, before.get(layer, ()), digests)
            for layer, path in paths.items()
        }
        self._refuse_renamed(old, new, corrections)
        derived = derive(self.recipe, None, self.hardware.device, new, digests, self.hardware.threads)
        with verifying(old.path.name):
            _verify(paths, labels, derived, new, digests)
        present = {entry["name"] for entries in labels.values() for entry in entries}
        notes = [note for note in records.run.notes if not note.startswith(LACKS)]
        notes += [LACKS + name for name in names.values() if self.recipe.labels and name not in present]
        coverage = {layer: {entry["value"]: entry["voxels"] for entry in entries} for layer, entries in labels.items()}
        first = next((anchors.parse(entry["anchors"], new.grid().shape)[0] for entry in labels[MAIN_LAYER]), None)
        focus = None if first is None else tuple(first.tolist())
        record = {"labels": labels, "derived": derived}
        return Corrected(record, {"classes": len(present)}, notes, coverage, digests, focus)

    def _refuse_renamed(self, old: Store, new: Store, corrections: Corrections) -> None:
        """A class that a case has only by painting must keep its name. The source's voxels vouch for the others."""
        had, saved = {value for layer in old.layers for value in old.classes(layer)}, corrections.classes
        for value, now in new.classes(MAIN_LAYER).items():
            then = saved.get(value, now)
            was_unnamed = then == str(value) and not self.recipe.labels
            if not (value in had or was_unnamed or then.casefold() == now.casefold()):
                raise corrections.unfit(f"label {value} was painted as '{then}', and would now be '{now}'")

    def _write(
        self, source: Shards, store: Store, layer: str, names: dict[int, str], before: Any, digests: Digests
    ) -> list[dict[str, Any]]:
        """Store one layer, and return its classes for the record."""
        grid, sizes, samples = store.grid(), Counter[int](), defaultdict[int, list[tuple[int, Array]]](list)
        layout = store.declare_layer(layer, grid, source.dtype, {})
        for slab in layout.slabs:
            regions = measure_labels(voxels := source[slab])
            digests |= write_shard(store.array_path(layer), layout, slab, voxels, self.hardware.threads)
            for value, at in anchors.sample_classes(voxels, regions).items():
                sizes[value] += int(regions.sizes[value])
                samples[value].append((int(regions.sizes[value]), at + corner(slab)))
        classes = {value: names.get(value, str(value)) for value in sorted(sizes)}
        store.declare_layer(layer, grid, source.dtype, classes)
        supplied = {entry["value"]: entry["ml_before"] for entry in before}
        return [
            {"value": value, "name": name, "voxels": sizes[value]}
            | {"ml_before": supplied.get(value, 0.0), "ml_after": sizes[value] * grid.voxel_ml}
            | ({"anchors": anchors.merge(samples[value], grid.shape)} if layer == MAIN_LAYER else {})
            for value, name in classes.items()
        ]


def _verify(
    paths: dict[str, Path], labels: dict[str, Any], derived: list[dict[str, Any]], store: Store, written: Digests
) -> None:
    """Every stored label is the saved one, and NumPy counts each class as the record does."""
    digests = Digests()
    for layer, path in paths.items():
        stored, saved, sizes = Shards(store.array_path(layer)), Shards(path), Counter[int]()
        for slab in stored.layout.slabs:
            voxels = stored.read(slab, digests)
            require(np.array_equal(voxels, saved[slab]), "the stored labels are not the corrected ones")
            values, counts = np.unique(voxels[voxels != 0], return_counts=True)
            sizes.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        require(sizes == {entry["value"]: entry["voxels"] for entry in labels[layer]}, "a class has another size")
    for claim in derived:
        verify_derived(claim, None, store, digests)
    require(digests == written, "the stored bytes are not the ones that were written")
