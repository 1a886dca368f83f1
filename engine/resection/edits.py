"""What a user decides about a case: the surface that they edit, and the ones that they confirm.

These files are theirs. A run only reads them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.errors import CaseError, UsageError
from ...storage.files import read_json, write_json
from ...storage.formats.tables import Row, read_table, write_table
from ...storage.grid import Array

FOLDER = "edits"
FARTHEST_MM = 10_000

_NUMBERS = ("base_l_mm", "base_p_mm", "base_s_mm", "height_mm")
_COLUMNS = {"point": ("point",)} | {
    name: (name.replace("_", ""), name.removesuffix("_mm").replace("_", "")) for name in _NUMBERS
}
POINTS = tuple(map("".join, product("ABCD", "1234")))
"""The names of the control points, row by row."""


@dataclass(frozen=True)
class Decisions:
    root: Path
    case: str

    @property
    def edit(self) -> Path:
        return self.root / FOLDER / self.case / "surface.csv"

    @property
    def confirmations(self) -> Path:
        return self.edit.with_name("confirmed.json")

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.edit, self.confirmations) if file.exists()]

    def error(self, file: Path, cause: str, remedy: str) -> CaseError:
        return CaseError(str(file.relative_to(self.root)), cause, remedy)

    def read_edit(self) -> Array | None:
        """4×4×4: for each control point, its base in LPS and its height. None if there is no edit."""
        if not self.edit.exists():
            return None
        try:
            rows = read_table(self.edit, _COLUMNS, list(_COLUMNS))
        except UsageError as error:
            cause, _, remedy = str(error).replace(str(self.edit), "it").rpartition(". ")
            raise self.error(self.edit, cause, remedy) from None
        found: dict[str, list[float]] = {}
        for row in rows:
            name = row.cells["point"].upper()
            if name not in POINTS or name in found:
                cause = f"line {row.line} is for '{name[:20]}', which is {'repeated' if name in found else 'no point'}"
                raise self.error(self.edit, cause, "Give each of A1 to D4 one row.")
            if any(heading.startswith("column ") for heading in row.others):
                cause = f"line {row.line} has a cell under no heading"
                raise self.error(self.edit, cause, "Remove it, and write decimals with a point.")
            found[name] = [self._number(row, column) for column in _NUMBERS]
        if missing := [name for name in POINTS if name not in found]:
            raise self.error(self.edit, f"it has no row for {', '.join(missing)}", "Give each of A1 to D4 one row.")
        return np.reshape([found[name] for name in POINTS], (4, 4, 4))

    def _number(self, row: Row, column: str) -> float:
        """A comma before exactly three digits could mark thousands, and is refused."""
        text = row.cells[column].replace("−", "-").removesuffix("mm").strip()
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?", text):
            number = float(text.replace(",", "."))
            if abs(number) <= FARTHEST_MM:
                return number
        cause = f"line {row.line} has '{text[:20]}' for {column}"
        raise self.error(self.edit, cause, f"Write a number of millimetres within ±{FARTHEST_MM}, such as -12.5.")

    def start_edit(self, points: Array) -> None:
        if self.edit.exists():
            raise UsageError(f"{self.edit} already holds an edit. Go on with it, or rename it to start again.")
        self.edit.parent.mkdir(parents=True, exist_ok=True)
        rows = zip(POINTS, *(points.reshape(16, 4).T.round(2) + 0.0).tolist(), strict=True)
        write_table(self.edit, list(_COLUMNS), (dict(zip(_COLUMNS, row, strict=True)) for row in rows))

    def read_confirmations(self) -> list[Any]:
        """Oldest first. Only the last one counts."""
        try:
            entries = read_json(self.confirmations)
        except FileNotFoundError:
            return []
        except ValueError:
            entries = None
        if not isinstance(entries, list):
            raise self.damaged
        return entries

    @property
    def damaged(self) -> CaseError:
        return self.error(
            self.confirmations, "it is not as ctprep wrote it", "Restore it, or rename it and confirm again."
        )

    def confirm(self, entry: Mapping[str, Any]) -> None:
        write_json(self.confirmations, [*self.read_confirmations(), entry])
