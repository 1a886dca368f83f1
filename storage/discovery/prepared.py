"""Stored cases as the input of another job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..cases import Case, Dataset, MaskVolume, Split, Traits
from ..errors import CaseError, UsageError
from ..files import Digests, read_json
from ..grid import Grid
from ..output_folder import is_ours
from ..volume import Spots, Volume
from ..zarr.shards import Shards
from ..zarr.spill import allocate
from ..zarr.store import MAIN_LAYER, Store

_SUFFIX = ".ome.zarr"


@contextmanager
def _intact(subject: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError) as error:
        remedy = "Run the command that made it again."
        raise CaseError(subject, f"it cannot be read ({error})", remedy, "conversion_failure") from None


def _read(store: Store, layer: str | None, digests: Digests) -> Volume:
    shards = Shards(store.array_path(layer))
    knots = store.attributes["knots"] if layer is None else None
    if knots and (np.diff(np.transpose(knots)[1]) < 0).any():
        raise ValueError("its --window falls somewhere, so its HU cannot be recovered")
    array = allocate(shards.shape, shards.dtype)
    in_memory = isinstance(array, np.ndarray)
    for slab in shards.layout.slabs:
        values = shards.read(slab, digests, array[slab] if in_memory else None)
        for plane in values if knots else ():
            plane[...] = np.interp(plane, *np.transpose(knots)[::-1])  # type: ignore
        array[slab] = values
    return Volume(array, store.grid(layer))


@dataclass(frozen=True)
class StoredLabels:
    """The map of every class."""

    store: Store
    structures: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file for file in self.store.files if file.is_relative_to(self.store.path / "labels"))

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        """First the main map, and then those with whole copies of the structures that it covers."""
        with _intact(self.store.path.name):
            for layer in (layer for layer in self.store.layers if layer == MAIN_LAYER or self.store.classes(layer)):
                yield MaskVolume(self.store.path.name, None, _read(self.store, layer, digests))


@dataclass(frozen=True)
class StoredScan:
    store: Store
    masks: tuple[StoredLabels, ...]
    traits = Traits()

    @property
    def subject(self) -> str:
        return self.store.path.name

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file for file in self.store.files if not file.is_relative_to(self.store.path / "labels"))

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        with _intact(self.subject):
            return self.store.grid(), ()

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        """The intensity map is undone. What it clipped stays clipped."""
        with _intact(self.subject):
            if not self.store.has_image:
                raise CaseError(self.subject, "it has only masks, and no scan", "Give the scan itself.")
            return _read(self.store, None, digests)


@dataclass(frozen=True)
class StoredCt(StoredScan):
    """A stored case in place of a scan, such as a result of `register`. It must hold one channel of HU."""

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        with _intact(self.subject):
            if len(channels := self.store.channels) > 1 or any(channel.knots for channel in channels):
                cause = "it is already prepared: it has an intensity map, or several channels"
                raise CaseError(self.subject, cause, "Give the original scan, or a result of register made from one.")
        return super().header()

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        """zarr-python is the second reader, along a line through the middle."""
        import zarr

        volume = super().read(digests, threads)
        depth, height, width = volume.grid.shape
        index = np.array([(z, height // 2, width // 2) for z in range(depth)])
        values = np.asarray(zarr.open_array(self.store.array_path(), mode="r")[:, height // 2, width // 2], float)
        return Volume(volume.array, volume.grid, Spots("zarr", volume.grid.world(index), values))


def is_prepared(path: Path) -> bool:
    """Whether this is an output folder or one of its cases."""
    return (path.name.endswith(_SUFFIX) and path.is_dir()) or (is_ours(path) and (path / "cases").is_dir())


def find_prepared(path: Path, scan: type[StoredScan] = StoredScan) -> Dataset:
    listed: dict[Path, tuple[Split, str]] = {path: ("train", "")}
    if not path.name.endswith(_SUFFIX):
        try:
            complete = [c for c in read_json(path / "run.json")["cases"] if c["state"].startswith("complete")]
        except (OSError, ValueError, LookupError):
            raise UsageError(f"{path} has no readable run.json. Run the command that made it again.") from None
        listed = {
            path / "cases" / f"{case['case']}{_SUFFIX}": (case["split"], case.get("patient", "")) for case in complete
        }
    classes: dict[int, str] = {}
    return Dataset([prepared_case(folder, *facts, scan, classes) for folder, facts in listed.items()], classes)


def prepared_case(
    folder: Path, split: Split, patient: str, scan: type[StoredScan] = StoredScan, classes: dict[int, str] | None = None
) -> Case:
    """One stored case as the input of another job. The names of its classes are added to `classes`."""
    name, store = folder.name.removesuffix(_SUFFIX), Store(folder)
    try:
        with _intact(folder.name):
            own = {value: known for layer in store.layers for value, known in store.classes(layer).items()}
            masks = (StoredLabels(store),) if MAIN_LAYER in store.layers else ()
    except CaseError as problem:
        return Case(name, (), split, problem)
    if classes is not None:
        classes |= own
    return Case(name, (scan(store, masks),), split, patient=patient)
