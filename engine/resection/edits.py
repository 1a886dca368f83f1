"""A user's edit of a surface and their confirmations: `surface.csv` and `confirmed.json` in `OUT/edits/<case>/`.

These files belong to the user. A run only reads them.
"""

import re
import shutil
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter

from ...storage.errors import CaseError, UsageError
from ...storage.files import digest_file, digest_json, read_json, write_json
from ...storage.formats.tables import Row, read_table, write_table
from ...storage.grid import Array
from ...storage.zarr.versions import EDITS, EditHistory
from .bezier import Patch, Patches
from .rules import Rules

FARTHEST_MM = 10_000
MOST_CUTS = 24

_NUMBERS = ("base_l_mm", "base_p_mm", "base_s_mm", "height_mm")
_COLUMNS = {"point": ("point",)} | {
    name: (name.replace("_", ""), name.removesuffix("_mm").replace("_", "")) for name in _NUMBERS
}
POINTS = tuple(map("".join, product("ABCD", "1234")))
"""The names of the control points, row by row."""


class Confirmation(BaseModel):
    """A user's approval of one surface for sequencing. It holds while the masks, rules and edit stay the same."""

    model_config = ConfigDict(frozen=True)

    name: str
    patch: Patches
    masks: str
    """The digest of the anatomy."""
    rules: Rules
    edit: Patches | None
    """The surface in the user's surface.csv at the time, if there was one."""
    time: str

    def staleness(self, masks: str, rules: Rules, edit: Patches | None) -> str | None:
        """Why the confirmation no longer holds, or None if it does."""
        if masks != self.masks:
            return "the masks have changed since the surface was confirmed"
        if rules != self.rules:
            return "--margin or --min-remnant has changed since the surface was confirmed"
        if edit not in (self.edit, self.patch):
            return f"the edit has been {'changed' if edit else 'removed'} since the surface was confirmed"
        return None


@dataclass(frozen=True)
class SurfaceEdits:
    """The two files of one case. A method raises CaseError for a file that cannot be read."""

    root: Path
    """The output folder of `plan`."""
    case: str

    @property
    def edit(self) -> Path:
        return self.root / EDITS / self.case / "surface.csv"

    @property
    def confirmations(self) -> Path:
        return self.edit.with_name("confirmed.json")

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.edit, self.confirmations) if file.exists()]

    def _error(self, file: Path, cause: str, remedy: str) -> CaseError:
        return CaseError(str(file.relative_to(self.root)), cause, remedy)

    def read_edit(self) -> Patches | None:
        """The edited surface, or None if there is no edit."""
        if not self.edit.exists():
            return None
        tables = [self._read_points(rows) for rows in self._read_cuts()]
        try:
            return tuple(map(Patch.of, tables))
        except ValueError as error:
            raise self._error(self.edit, str(error), "Change only height_mm, or move all the bases together.") from None

    def _read_cuts(self) -> list[list[Row]]:
        """The rows of each cut, in the order of their numbers. A file with one cut needs no `cut` column."""
        try:
            rows = read_table(self.edit, {"cut": ("cut",), **_COLUMNS}, list(_COLUMNS))
        except UsageError as error:
            cause, _, remedy = str(error).replace(str(self.edit), "it").rpartition(". ")
            raise self._error(self.edit, cause, remedy) from None
        cuts: dict[int, list[Row]] = {}
        is_numbered = any(row.cells["cut"] for row in rows)
        for row in rows:
            number = re.fullmatch(r"(\d{1,2})([.,]0*)?", row.cells["cut"] if is_numbered else "1")
            if not number or not 1 <= int(number[1]) <= MOST_CUTS:
                cause = f"line {row.line} has '{row.cells['cut'][:20]}' for cut"
                raise self._error(self.edit, cause, f"Give every row the number of its cut, from 1 to {MOST_CUTS}.")
            cuts.setdefault(int(number[1]), []).append(row)
        return [cuts[number] for number in sorted(cuts)] or [[]]

    def _read_points(self, rows: list[Row]) -> Array:
        """4×4×4: for each control point of one cut, its base in LPS and its height."""
        found: dict[str, list[float]] = {}
        for row in rows:
            name = row.cells["point"].upper()
            if name not in POINTS or name in found:
                cause = f"line {row.line} is for '{name[:20]}', which is {'repeated' if name in found else 'no point'}"
                raise self._error(self.edit, cause, "Give each of A1 to D4 one row.")
            if any(heading.startswith("column ") for heading in row.others):
                cause = f"line {row.line} has a cell under no heading"
                raise self._error(self.edit, cause, "Remove it, and write decimals with a point.")
            found[name] = [self._number(row, column) for column in _NUMBERS]
        if missing := [name for name in POINTS if name not in found]:
            which = f"cut {rows[0].cells['cut']}" if rows and rows[0].cells["cut"] else "it"
            cause = f"{which} has no row for {', '.join(missing)}"
            raise self._error(self.edit, cause, "Give each of A1 to D4 one row.")
        return np.reshape([found[name] for name in POINTS], (4, 4, 4))

    def _number(self, row: Row, column: str) -> float:
        """A comma before exactly three digits could mark thousands, and is refused."""
        text = row.cells[column].replace("−", "-").removesuffix("mm").strip()
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?", text):
            number = float(text.replace(",", "."))
            if abs(number) <= FARTHEST_MM:
                return number
        cause = f"line {row.line} has '{text[:20]}' for {column}"
        raise self._error(self.edit, cause, f"Write a number of millimetres within ±{FARTHEST_MM}, such as -12.5.")

    def start_edit(self, surface: Patches) -> None:
        """Write a surface for the user to change. An existing edit is never replaced."""
        if self.edit.exists():
            raise UsageError(f"{self.edit} already holds an edit. Go on with it, or rename it to start again.")
        self.edit.parent.mkdir(parents=True, exist_ok=True)
        _write_surface(self.edit, surface)

    @property
    def stamp(self) -> str:
        """Changes whenever one of the two files does."""
        return digest_json([(file.name, digest_file(file)) for file in self.files])

    def save_edit(self, surface: Patches, masks: str) -> None:
        """Replace the edit. The new one is kept as a version, and so is the old one if it was typed by hand.

        `masks` is the digest of the anatomy on which it was drawn.
        """
        history, name = EditHistory(self.root, self.case), self.edit.name
        last = history.latest(name)
        if self.edit.exists() and not (last and digest_file(last.path / name) == digest_file(self.edit)):
            with history.saving(history.number, masks, "Found in surface.csv") as version:
                shutil.copyfile(self.edit, version.path / name)
        with history.saving(history.number, masks, "Moved control points") as version:
            _write_surface(version.path / name, surface)
        _write_surface(self.edit, surface)

    def read_confirmations(self) -> list[Confirmation]:
        """Oldest first. Only the last one counts."""
        try:
            return TypeAdapter(list[Confirmation]).validate_python(read_json(self.confirmations))
        except FileNotFoundError:
            return []
        except ValueError:
            remedy = "Restore it, or rename it and confirm again."
            raise self._error(self.confirmations, "it is not as ctprep wrote it", remedy) from None

    def confirm(self, confirmation: Confirmation) -> None:
        """Add a confirmation after the earlier ones."""
        entries = [*self.read_confirmations(), confirmation]
        write_json(self.confirmations, [entry.model_dump(mode="json") for entry in entries])


def _write_surface(path: Path, surface: Patches) -> None:
    rows = (
        ({"cut": number} if len(surface) > 1 else {}) | dict(zip(_COLUMNS, (point, *values), strict=True))
        for number, patch in enumerate(surface, 1)
        for point, values in zip(POINTS, (patch.table.reshape(16, 4).round(2) + 0.0).tolist(), strict=True)
    )
    write_table(path, ["cut"] * (len(surface) > 1) + list(_COLUMNS), rows)
