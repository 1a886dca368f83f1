"""A complete case as users read it, and the checks that it is still as it was verified."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.errors import UsageError
from ...storage.files import Digests, Fingerprint, digest_json
from ...storage.grid import Array
from ...storage.zarr.store import MAIN_LAYER, Store, derived_layer
from ..records import BrokenRecords, Payloads, seal_of, unlink


@dataclass(frozen=True)
class StoredCase:
    """One complete case. Arrays are lazy Zarr arrays with axes z, y, x: index them to read."""

    name: str
    """The case's name, as in cases.csv."""
    split: str
    """Whether it is for "train", "val" or "test", as the input says."""
    store: Store
    """Its OME-Zarr folder, for low-level access."""
    seal: str
    """The digest of its last record, which changes whenever the case does."""
    patient: str
    """The same for every case of one patient: the name of the first."""
    group: str
    """The same for cases that share a fold: those of one patient, and copies of one scan."""
    manifest: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Its cells in the manifest's [other columns](inputs.md#manifests), as text."""

    @property
    def path(self) -> Path:
        """Its OME-Zarr folder."""
        return self.store.path

    @property
    def image(self) -> Any:
        """The scan, or None if the case has only masks. For those, format 1 stored a blank one."""
        return self.layer(None) if self.store.array_path().exists() else None

    @property
    def channels(self) -> list[str]:
        """The names of the image's channels. If there are several, `image` has the axes c, z, y, x."""
        return [channel.name for channel in self.store.channels]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of voxels along z, y and x."""
        return self.store.grid().shape

    @property
    def labels(self) -> Any:
        """The map of every class, or None if the case has no labels."""
        return self.layer(MAIN_LAYER) if MAIN_LAYER in self.store.layers else None

    @property
    def classes(self) -> dict[int, str]:
        """The name of each label value that is present."""
        return {value: name for layer in self.store.layers for value, name in self.store.classes(layer).items()}

    @property
    def affine(self) -> Array:
        """From (z, y, x, 1) indices to LPS (x, y, z, 1) millimetres."""
        return self.store.grid().matrix

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between voxels along z, y and x, in millimetres."""
        return tuple(self.store.grid().spacing.tolist())

    @property
    def records(self) -> dict[str, Any]:
        """What was recorded about the input, the decision, the work and the checks. Digests are checked on reading."""
        return unlink(self.store.records)

    @property
    def shared_name(self) -> str:
        """Its name in `export --format zarr`. Only these records give it, as they hold times that the copy lacks."""
        return f"case-{digest_json(self.records)[:12]}"

    def is_intact(self, known: Digests) -> bool:
        """Whether its files hold the bytes that were verified.

        Args:
            known: Digests of files that have been read already. It may be empty.
        """
        return Fingerprint.of(self.store.files, "", known).digest == self.records["execution"]["output"]["digest"]

    def layer(self, name: str | None) -> Any:
        """A stored array, as a lazy Zarr array.

        Args:
            name: A label layer, such as "segmentation". None gives the image.
        """
        import zarr

        return zarr.open_array(self.store.array_path(name), mode="r")

    def mask(self, name: str | int) -> Array:
        """One whole class as booleans, including voxels that it shares with another.

        Args:
            name: The class's name, or its value in the label map.
        """
        own = self.classes.get(name) if isinstance(name, int) else name
        if own in self.store.layers and not self.store.classes(own):  # a layer to itself
            return np.not_equal(self.store.read(own).array, 0)
        value = self._value(name)
        return np.equal(self.store.read(self.store.layer_of(value)).array, value)

    def distance(self, name: str | int) -> Any:
        """A class's signed distance map in millimetres, negative inside, if `prepare` was asked for it.

        Args:
            name: The class's name, or its value in the label map.
        """
        return self._derived("distance", name)

    def instances(self, name: str | int) -> Any:
        """A class's connected pieces, numbered from 1, if `prepare` was asked for them.

        Args:
            name: The class's name, or its value in the label map.
        """
        return self._derived("instances", name)

    def _derived(self, kind: str, name: str | int) -> Any:
        if not self.store.array_path(layer := derived_layer(kind, self._value(name))).exists():
            raise KeyError(f"{self.name} has no {kind} of {name!r}; prepare it with --{kind.rstrip('s')}s {name}")
        return self.layer(layer)

    def _value(self, name: str | int) -> int:
        for value, known in self.classes.items():
            if name in (value, known):
                return value
        raise KeyError(f"{self.name} has no class {name!r}; it has {', '.join(self.classes.values()) or 'none'}")


def check_records(case: StoredCase) -> str | None:
    """What is wrong with a case's records, if anything."""
    try:
        _sealed_records(case)
    except BrokenRecords as error:
        return str(error)
    return None


def check_store(case: StoredCase) -> str | None:
    """What is wrong with a case's records or files, if anything. It reads every byte."""
    try:
        verified = _sealed_records(case)["execution"]["output"]["digest"]
        if Fingerprint.of(case.store.files, "", {}).digest != verified:
            return "its files have changed since it was verified"
        case.store.grid()
    except BrokenRecords as error:
        return str(error)
    except (OSError, UsageError, ValueError) as error:
        return f"it cannot be read ({getattr(error, 'strerror', None) or error})"
    return None


def _sealed_records(case: StoredCase) -> Payloads:
    try:
        records = case.store.records
    except (OSError, ValueError, LookupError, TypeError):
        raise BrokenRecords(
            "its records are missing or unreadable" if case.path.exists() else "its store is missing"
        ) from None
    try:
        payloads = unlink(records)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BrokenRecords(error if isinstance(error, ValueError) else "its records have been changed") from None
    if case.seal not in ("", seal_of(records)):
        raise BrokenRecords("its records are not the ones that this run wrote")
    return payloads
