"""Read an output folder."""

import importlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.flow import Outcome
from ..engine.records import unlink
from ..engine.workspace import Workspace
from ..storage.errors import UsageError
from ..storage.files import read_json
from ..storage.grid import Array
from ..storage.store import MAIN_LAYER, Store, check_format

RUN_FILE = "run.json"


def read_run(root: Path) -> dict[str, Any]:
    try:
        run = read_json(root / RUN_FILE)
        version = run["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{root} holds no ctprep results. Name the OUT folder of an earlier command.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{root / RUN_FILE} is damaged. Delete it and run the command that made it again.") from None
    check_format(version, root)
    return run


@dataclass(frozen=True)
class StoredCase:
    """One complete case. Arrays are lazy Zarr arrays with axes z, y, x: index them to read."""

    name: str
    split: str
    store: Store

    @property
    def path(self) -> Path:
        return self.store.path

    @property
    def image(self) -> Any:
        return self.layer(None)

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
        return tuple(self.store.grid().spacing.tolist())

    @property
    def records(self) -> dict[str, Any]:
        """The payloads of the linked records, checked against their digests."""
        return unlink(self.store.records)

    def layer(self, name: str | None) -> Any:
        """A label layer by name; with None, the image."""
        return importlib.import_module("zarr").open_array(self.store.array_path(name), mode="r")

    def mask(self, name: str | int) -> Array:
        """One whole class as booleans, by name or value, including voxels that it shares with another."""
        for layer in reversed(self.store.layers):
            for value, known in self.store.classes(layer).items():
                if name in (value, known):
                    return np.equal(self.store.read(layer).array, value)
        raise KeyError(f"{self.name} has no class {name!r}; it has {', '.join(self.classes.values()) or 'none'}")


class Cohort:
    """An output folder. It iterates over its complete cases, and gives one by name or position."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        run = read_run(self.path)
        self.job: str = run["job"]
        self.seconds: float = run["seconds"]
        self.notes: list[str] = run["notes"]
        self.records = unlink(run["records"])
        self.outcomes = [Outcome(**entry) for entry in run["cases"]]
        """Every case, whatever its state."""
        store = Workspace(self.path).store
        self._cases = [StoredCase(o.case, o.split, store(o.case)) for o in self.outcomes if o.is_complete]
        self._by_name = {case.name: case for case in self._cases}

    def __len__(self) -> int:
        return len(self._cases)

    def __iter__(self) -> Iterator[StoredCase]:
        return iter(self._cases)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, key: str | int) -> StoredCase:
        if not isinstance(key, str):
            return self._cases[key]
        if key not in self._by_name:
            state = next((f"{o.state}: {o.reason}" for o in self.outcomes if o.case == key), "not in this cohort")
            raise KeyError(f"{key} is {state}")
        return self._by_name[key]

    def __repr__(self) -> str:
        return f"Cohort({str(self.path)!r}, {dict(self.counts)})"

    @property
    def counts(self) -> Counter[str]:
        """The number of cases in each state."""
        return Counter(outcome.state for outcome in self.outcomes)

    @property
    def quarantined(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.state == "quarantined"]

    @property
    def recipe(self) -> dict[str, Any] | None:
        """What was chosen for the whole cohort; None if the run did not get that far."""
        return self.records.get("decision", {}).get("recipe")

    @property
    def patch_size(self) -> list[int] | None:
        return self.records.get("decision", {}).get("patch_size")

    @property
    def exit_code(self) -> int:
        counts = self.counts
        return 1 if counts["failed_system"] or counts["pending"] else 3 if counts["quarantined"] else 0


def open_cohort(out: str | Path) -> Cohort:
    """Open the results in a folder, finished or not.

    >>> case = open_cohort("prepared")["liver_31"]
    >>> patch = case.image[:96, :96, :96]
    """
    return Cohort(out)
