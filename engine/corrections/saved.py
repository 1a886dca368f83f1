"""The corrections that a user has saved for one case: changed label layers, and decisions on vessel links."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ConfigDict, TypeAdapter

from ...storage.errors import CaseError
from ...storage.files import digest, digest_json, write_json
from ...storage.grid import Array
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store
from ...storage.zarr.versions import EDITS, EditHistory, Version
from ..records import CaseRecords

_LINKS_FILE, _ORIGINALS = "links.json", "originals.ome.zarr"

Voxel = tuple[int, int, int]


class LinkDecision(BaseModel):
    """Whether the two pieces of a vessel that hold these voxels may be joined."""

    model_config = ConfigDict(frozen=True)

    vessel: str
    start: Voxel
    stop: Voxel
    accept: bool


class Applied(BaseModel):
    """Which corrections a stored case has. It is `corrections` in the execution record."""

    version: int = 0
    digest: str = ""

    @staticmethod
    def of(records: CaseRecords) -> "Applied":
        return Applied.model_validate(records.execution.details.get("corrections", {}))


_DECISIONS = TypeAdapter(list[LinkDecision])


def masks_digest(store: Store, layers: Iterable[str]) -> str:
    """Identifies these label layers of a case by their grid and voxels, however they are compressed."""
    grid, arrays = store.grid(), {name: Shards(store.array_path(name)) for name in layers}
    voxels = {name: [digest(a.read(slab, {}).data) for slab in a.layout.slabs] for name, a in arrays.items()}
    return digest_json([grid.shape, (grid.matrix.round(3) + 0.0).tolist(), voxels])


@dataclass(frozen=True)
class Corrections:
    """The saved versions of a case's masks, oldest first. The last one is how the masks stand."""

    history: EditHistory
    versions: tuple[Version, ...]

    @staticmethod
    def read(root: Path, case: str) -> "Corrections":
        return Corrections(history := EditHistory(root, case), tuple(history.versions))

    def until(self, number: int) -> "Corrections":
        """As they stood after an earlier save. With 0, before any."""
        return Corrections(self.history, tuple(version for version in self.versions if version.number <= number))

    @property
    def number(self) -> int:
        return self.versions[-1].number if self.versions else 0

    @cached_property
    def stamp(self) -> Applied:
        """What a case that has all of these records."""
        try:
            digests = [version.record.digest for version in self.versions]
        except (OSError, ValueError, LookupError):
            raise self._damaged() from None
        return Applied(version=self.number, digest=digest_json(digests) if digests else "")

    def lead_to(self, records: CaseRecords) -> bool:
        """Whether a stored case has just the first few of these, or none."""
        return (applied := Applied.of(records)) == self.until(applied.version).stamp

    def check(self, base: str | None) -> None:
        """Raise CaseError if a version is damaged, or if they were made on other masks than those with this digest."""
        if self.stamp.version and not all(version.is_intact() for version in self.versions):
            raise self._damaged()
        if base is not None and self.versions[0].record.base != base:
            raise self.unfit("its masks or their grid have changed since these corrections were saved")

    @property
    def classes(self) -> dict[int, str]:
        """What each value of the main layer was called when that was last saved."""
        stores = [version.masks for version in self.versions if MAIN_LAYER in version.masks.layers]
        return stores[-1].classes(MAIN_LAYER) if stores else {}

    @property
    def layers(self) -> dict[str, Path]:
        """The newest array of each layer that has been changed."""
        return {name: v.masks.array_path(name) for v in self.versions for name in v.masks.layers}

    @property
    def originals(self) -> dict[str, Path]:
        """The array of each of `layers` before its first change, unless the case had no such layer."""
        stores = [Store(version.path / _ORIGINALS) for version in self.versions]
        return {name: store.array_path(name) for store in stores for name in store.layers}

    @property
    def links(self) -> list[LinkDecision]:
        files = [file for version in self.versions if (file := version.path / _LINKS_FILE).exists()]
        return _DECISIONS.validate_json(files[-1].read_bytes()) if files else []

    def save(
        self,
        store: Store,
        editable: Sequence[str],
        layers: Mapping[str, Array],
        links: Sequence[LinkDecision],
        note: str,
        classes: Mapping[int, str] | None = None,
    ) -> int:
        """Add a version to these, and return its number. UsageError says if somebody else has saved one meanwhile.

        Args:
            store: The case, with these corrections applied.
            editable: Every layer that a user could have changed.
            classes: The name of each value of the main layer.
        """
        base = self.versions[0].record.base if self.versions else masks_digest(store, {*editable} & {*store.layers})
        known = self.layers
        with self.history.saving(self.number, base, note) as draft:
            before = Store(draft.path / _ORIGINALS)
            for name, array in layers.items():
                _add_layer(draft.masks, store, name, array, classes if name == MAIN_LAYER else None)
                if name not in known and name in store.layers:
                    _add_layer(before, store, name, store.read(name).array)
            if list(links) != self.links:
                write_json(draft.path / _LINKS_FILE, [decision.model_dump() for decision in links])
        return self.number + 1

    @property
    def _subject(self) -> str:
        return f"{EDITS}/{self.history.case}/{self.history.folder.name}"

    def unfit(self, cause: str) -> CaseError:
        """The error for a case that these corrections no longer fit."""
        remedy = "Go back to the earlier input and options, or move this folder away to go on without it."
        return CaseError(self._subject, cause, remedy, "changed_input")

    def _damaged(self) -> CaseError:
        remedy = "Restore it from a copy, or move the damaged version and all later ones away."
        return CaseError(self._subject, "a saved version is damaged", remedy, "conversion_failure")


def _add_layer(store: Store, case: Store, name: str, array: Array, classes: Mapping[int, str] | None = None) -> None:
    if not store.layers:
        store.declare_no_image(case.grid())
    store.write_layer(name, case.grid(), array, classes or {}, {})
