"""Check a stored sequence.csv from its rows alone, without the simulator."""

import csv
from collections.abc import Callable

import numpy as np

from ....kernels import cutting
from ....kernels.backend.vocabulary import Array
from ...volumes.reference import require
from ..anatomy import VESSEL_REACH_MM, Anatomy
from .cells import SequenceFigures
from .rankers import ALLOWANCE_ML

_ROUNDING_MM = 0.01


def check_sequence(
    table: bytes, figures: SequenceFigures, is_on_surface: Callable[[Array], bool], anatomy: Anatomy
) -> None:
    """The path stays on the surface, seals vessels, cuts each cell once, and takes the claimed time and blood."""
    steps = list(csv.DictReader(table.decode().splitlines()))
    placed = [step for step in steps if step["action"] != "lift"]
    points = np.array([[step[f"{axis}_mm"] for axis in "lps"] for step in placed], float)
    actions = np.array([step["action"] for step in placed])
    require(is_on_surface(points), "the path leaves the surface")
    require(
        not anatomy.near_vessel(points[actions == "cut"], VESSEL_REACH_MM - _ROUNDING_MM).any(),
        "a vessel is cut, not sealed",
    )
    cut = [(step["row"], step["column"]) for step in placed if step["action"] == "cut"]
    require(len(set(cut)) == len(cut) == figures["cells"] - figures["vessel_cells"], "not every cell is cut once")
    require(("seal" in actions) == (figures["vessel_cells"] > 0), "a vessel is not sealed")
    places = np.array([[step["step"], step["row"], step["column"]] for step in placed], int)
    moves = np.abs(np.diff(places, axis=0))
    require((moves[:, 1:].sum(axis=1) <= moves[:, 0]).all(), "the tool moves more than a cell in a step")
    minutes, blood = cutting.STEP_SECONDS / 60, 0.0
    for number, step in enumerate(steps):
        cycle = cutting.CLAMPED_MINUTES + cutting.RELEASED_MINUTES
        start = number * minutes % cycle
        released = max(min(start + minutes, cycle) - max(start, cutting.CLAMPED_MINUTES), 0)
        blood += released * min(cutting.MOST_FLOW, cutting.FLOW_PER_MM2 * float(step["exposed_mm2"]))
    require(abs(len(steps) * minutes - figures["minutes"]) < 0.01, "the sequence takes another time")
    if figures["blood_ml"] is None or figures["serpentine_blood_ml"] is None:
        require(not any(step["blood_ml"] for step in steps), "the sequence gives blood that cannot be known")
        return
    require(abs(blood - figures["blood_ml"]) < 0.01, "the sequence loses another amount of blood")
    require(blood <= figures["serpentine_blood_ml"] + ALLOWANCE_ML + 0.01, "the sequence is over its budget")
