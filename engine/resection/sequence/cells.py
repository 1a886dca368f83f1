"""Divide the cut part of a surface into cells for the simulator, and turn its moves into rows of sequence.csv."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy import ndimage

from ....kernels.backend.vocabulary import Array
from ....kernels.cutting import (
    CELL_MM,
    MOST_VESSEL_CELLS,
    SHEET_CELLS,
    SHEET_VESSELS,
    STEP_SECONDS,
    Move,
    Simulator,
    blood_by_step,
)
from ..anatomy import Anatomy
from ..cuts import Cut, parts_piece

STEP_COLUMNS = ("step", "minutes", "action", "row", "column", "l_mm", "p_mm", "s_mm", "exposed_mm2", "blood_ml")
Step = dict[str, str | float | None]
"""A row of sequence.csv."""


class SequenceFigures(TypedDict):
    """The columns of plans.csv that describe a cutting sequence. Blood is None where `blood_note` says why."""

    ranker: str
    cells: int
    vessel_cells: int
    minutes: float
    blood_ml: float | None
    serpentine_minutes: float
    serpentine_blood_ml: float | None
    budget_ml: float | None
    blood_note: str


def why_no_blood(simulator: Simulator, has_vessels: bool = True) -> str:
    """Why the simulated blood loss of a sheet means nothing, or "" if the simulator was made for such sheets."""
    if not has_vessels:
        return "no blood loss is given: there is no vessel mask"
    cells, sizes = len(simulator.vessels), np.unique(simulator.vessels[simulator.vessels >= 0], return_counts=True)[1]
    largest = sizes.max(initial=0)
    is_within = SHEET_CELLS[0] <= cells <= SHEET_CELLS[1] and SHEET_VESSELS[0] <= len(sizes) <= SHEET_VESSELS[1]
    if is_within and largest <= MOST_VESSEL_CELLS:
        return ""
    made_for = "{:,} to {:,} cells with {} to {} vessels".format(*SHEET_CELLS, *SHEET_VESSELS)
    vessels = f"{len(sizes) or 'no'} vessel{'s' * (len(sizes) != 1)}" + f" of up to {largest}" * bool(largest)
    return (
        f"no blood loss is given: the simulator was made for {made_for} of up to {MOST_VESSEL_CELLS} cells, "
        f"and this cut has {cells:,} cells with {vessels}"
    )


@dataclass(frozen=True)
class Sheet:
    """The cuts of a surface as one two-dimensional grid of cells, with an empty row between two cuts."""

    points: Array
    """Rows × columns × 3: the centre of each cell, on the surface, in LPS."""
    tissue: Array
    """Which cells must be cut or sealed."""
    vessel: Array
    """Which of those are near a vessel."""

    @staticmethod
    def of(anatomy: Anatomy, cuts: Sequence[Cut]) -> "Sheet | None":
        """The cells of all cuts, or None if nothing is cut."""
        sheets = [sheet for cut in cuts if (sheet := Sheet._of_one(anatomy, cut))]
        if not sheets:
            return None
        width = max(sheet.tissue.shape[1] for sheet in sheets)

        def stacked(maps: list[Array]) -> Array:
            padded = (np.pad(own, [(0, 1), (0, width - own.shape[1]), (0, 0)][: own.ndim]) for own in maps)
            return np.vstack(list(padded))[:-1]

        return Sheet(*(stacked([vars(sheet)[name] for sheet in sheets]) for name in vars(sheets[0])))

    @staticmethod
    def _of_one(anatomy: Anatomy, cut: Cut) -> "Sheet | None":
        """The cells of one cut.

        Cells on a slope are skewed, so their pitch is adjusted to keep the mean area at `CELL_MM` squared.
        """
        if not cut.is_cut.any():
            return None
        down, across = (
            _lengths(cut.samples.points, cut.is_cut),
            _lengths(cut.samples.points.swapaxes(0, 1), cut.is_cut.T),
        )
        if_square = np.outer([*down, down[-1]], [*across, across[-1]])[cut.is_cut].sum()
        pitch = CELL_MM * np.sqrt(if_square / cut.areas_mm2.sum())
        u, v = _evenly(cut.u, down, cut.is_cut, pitch), _evenly(cut.v, across, cut.is_cut.T, pitch)
        samples = cut.patch.sample(u, v)
        tissue, vessel = parts_piece(anatomy, cut.tissue, cut.piece, samples), anatomy.near_vessel(samples.points)
        tissue |= vessel & ndimage.binary_fill_holes(tissue)  # a liver mask may leave out its vessels
        return Sheet(samples.points, tissue, vessel & tissue) if tissue.any() else None

    def steps(self, simulator: Simulator, moves: list[Move], has_blood: bool) -> list[Step]:
        """One row for every time step of the tool. A lifted tool has no position."""
        listed = []
        for move in moves:
            listed += [("travel" if cell >= 0 else "lift", cell, move.exposed) for cell in move.travel]
            listed += [("cut" if simulator.vessels[move.cell] < 0 else "seal", move.cell, move.exposed)] * move.steps
        rows, blood = [], blood_by_step(np.array([exposed for _, _, exposed in listed])).round(3).tolist()
        places, points = simulator.places.tolist(), self.points[tuple(simulator.places.T)].round(3).tolist()
        for n, (action, cell, exposed) in enumerate(listed):
            where = (*places[cell], *points[cell]) if cell >= 0 else (None,) * 5
            values = n + 1, round((n + 1) * STEP_SECONDS / 60, 4), action, *where, exposed * CELL_MM**2
            rows.append(dict(zip(STEP_COLUMNS, (*values, blood[n] if has_blood else None), strict=True)))
        return rows


def _lengths(points: Array, is_cut: Array) -> Array:
    """The mean distance along the surface from each row of samples to the next, within the cut."""
    return np.average(np.linalg.norm(np.diff(points, axis=0), axis=2), 1, (is_cut[1:] | is_cut[:-1]) + 1e-9)


def _evenly(positions: Array, lengths: Array, is_cut: Array, pitch: float) -> Array:
    """The positions along the first axis of cell centres that are `pitch` millimetres apart on the surface."""
    travelled = np.cumsum([0, *lengths])
    first, last = travelled[np.flatnonzero(is_cut.any(axis=1))[[0, -1]]]
    count = int((last - first) // pitch) + 1
    return np.interp((first + last) / 2 + pitch * (np.arange(count) - (count - 1) / 2), travelled, positions)
