"""Mend the vessels of one case and measure its structures and lesions. Nothing here reads or writes a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from ...kernels import Link, audit_gaps
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...storage.grid import Grid
from .lesions import Lesions
from .structures import VESSELS, mended

Row = dict[str, Any]
"""A row of a CSV table. Its columns depend on which structures the case has."""

USUAL = {"liver": (500, 2500), "vessel": (1, 100), "volume_ml": (0.1, 500), "diameter_mm": (0.5, 200)}
"""A result outside its range is marked for review. Volumes are in millilitres."""
MOST_PIECES = 10_000
"""A vessel mask in more pieces than this is noise. It gets no links, since any would be chance."""
_OUTSIDE = "it does not touch the liver"

LESION_COLUMNS = [
    *("lesion", "volume_ml", "diameter_mm"),
    *(f"{name}_distance_mm" for name in VESSELS),
    *(f"{name}_contact" for name in VESSELS),
    *(f"{mended(name)}_distance_mm" for name in VESSELS),
    *("voxels", "centre_l_mm", "centre_p_mm", "centre_s_mm", "spacing_zyx_mm", "review"),
]
_SIDE_COLUMNS = ("piece", "radius_mm", "angle", "tolerance", "l_mm", "p_mm", "s_mm")
LINK_COLUMNS = [
    *("vessel", "accepted", "reason", "kind", "gap_mm", "tube_radius_mm", "added_mm3"),
    *(f"{side}_{column}" for side in ("start", "stop") for column in _SIDE_COLUMNS),
]


@dataclass(frozen=True)
class Analysis:
    """The mended masks of one case, and its rows of cases.csv, lesions.csv and bridges.csv."""

    masks: dict[str, Array]
    """The original masks, followed by the mended vessels."""
    lesions: Lesions | None
    summary: Row
    lesion_rows: list[Row]
    link_rows: list[Row]


def analyse(originals: Mapping[str, Array], grid: Grid, bridged: Sequence[str], min_lesion_voxels: int) -> Analysis:
    """Mend the vessels named in `bridged`, in that order, and measure every structure.

    The masks are booleans on `grid`, on either device. A structure without a mask is not measured.
    """
    masks, link_rows = dict(originals), []
    bits = {name: Bits.of(mask) for name, mask in masks.items()}
    inside = masks["liver"] if "liver" in bits and bits["liver"].any() else None
    pieces = {name: Components.of(bits[name]).count for name in VESSELS if name in bits}
    for name in bridged:
        if pieces[name] > MOST_PIECES:
            masks[mended(name)], bits[mended(name)] = masks[name], bits[name]
            continue
        others = [bits[other] for other in bits if other not in ("liver", name)]
        avoid = Bits.union(others).unpack() if others else None
        masks[mended(name)], links = audit_gaps(masks[name], grid.spacing, inside, avoid)
        bits[mended(name)] = Bits.of(masks[mended(name)])
        link_rows += _link_rows(name, links, grid)
    summary: Row = {f"{name}_ml": _ml(mask.count(), grid) for name, mask in bits.items()}
    summary |= {f"{name}_pieces": count for name, count in pieces.items()}
    for name in bridged:
        summary[f"{name}_links"] = sum(row["vessel"] == name and row["accepted"] for row in link_rows)
    lesions = Lesions.of(bits["tumor"], grid, min_lesion_voxels) if "tumor" in bits else None
    rows = _lesion_rows(lesions, bits, summary) if lesions else []
    if lesions:
        summary |= {"lesions": len(rows), "fragments": lesions.fragments}
        summary["largest_diameter_mm"] = max((row["diameter_mm"] for row in rows), default=None)
        for key in (f"{name}_distance_mm" for name in VESSELS if name in bits):
            summary[key] = min((row[key] for row in rows if row[key] is not None), default=None)
    summary["review"] = "; ".join(_findings(summary, rows, bits))
    return Analysis(masks, lesions, summary, rows, link_rows)


def _ml(voxels: int, grid: Grid) -> float:
    return round(voxels * grid.voxel_ml, 6)


def _position(name: str, point: Array) -> Row:
    return {f"{name}_{axis}_mm": value for axis, value in zip("lps", point.round(4).tolist(), strict=True)}


def _lesion_rows(lesions: Lesions, bits: Mapping[str, Bits], summary: Row) -> list[Row]:
    rows, voxel_ml = [], lesions.grid.voxel_ml
    for number, (size, (centre, ends)) in enumerate(zip(lesions.sizes.tolist(), lesions.shapes(), strict=True), 1):
        row = {"lesion": number, "voxels": size, "volume_ml": round(size * voxel_ml, 6)}
        row["diameter_mm"] = round(float(np.linalg.norm(ends[0] - ends[1])), 4)
        flags = (_unusual(key, row[key], USUAL[key]) for key in ("volume_ml", "diameter_mm"))
        row |= {"review": "; ".join(filter(None, flags)), "diameter_ends": ends.round(6).tolist()}
        rows.append(row | _position("centre", centre))
    if rows and "liver" in bits and bits["liver"].any():
        for row in compress(rows, ~lesions.touch(bits["liver"])):
            row["review"] = "; ".join(filter(None, [row["review"], _OUTSIDE]))
    for name in (name for name in VESSELS if name in bits and rows):
        found, touch = lesions.distances(bits[name]), lesions.touch(bits[name])
        after = lesions.distances(bits[mended(name)]) if summary.get(f"{name}_links") else found
        for n, row in enumerate(rows):
            contact = None if found is None else "contact" if found[n] == 0 else "touching" if touch[n] else "apart"
            row |= {f"{name}_distance_mm": _distance(found, n), f"{name}_contact": contact}
            if mended(name) in bits:
                row[f"{mended(name)}_distance_mm"] = _distance(after, n)
    return rows


def _distance(distances: Array | None, lesion: int) -> float | None:
    return None if distances is None else round(float(distances[lesion]), 4)


def _link_rows(vessel: str, links: list[Link], grid: Grid) -> Iterator[Row]:
    ends = grid.world(np.reshape([(link.start, link.stop) for link in links], (-1, 3))).reshape(-1, 2, 3)
    for link, (start, stop) in zip(links, ends, strict=True):
        row = {"vessel": vessel, "accepted": link.accepted, "reason": link.reason, "kind": link.kind}
        row |= {"gap_mm": link.gap_mm, "tube_radius_mm": link.tube_radius_mm, "added_mm3": link.added_mm3}
        for n, (side, point) in enumerate((("start", start), ("stop", stop))):
            row |= {f"{side}_piece": link.pieces[n], f"{side}_radius_mm": link.radii_mm[n]}
            row |= {f"{side}_angle": link.angles[n], f"{side}_tolerance": link.angle_tolerances[n]}
            row |= _position(side, point)
        yield row


def _unusual(key: str, value: float, usual: tuple[float, float]) -> str:
    return "" if usual[0] <= value <= usual[1] else f"{key} is outside {usual[0]:g} to {usual[1]:g}"


def _findings(summary: Row, lesion_rows: list[Row], bits: Mapping[str, Bits]) -> Iterator[str]:
    """The reasons why a person should check the case."""
    for name in (name for name in ("liver", *VESSELS) if name in bits):
        if finding := _unusual(f"{name}_ml", summary[f"{name}_ml"], USUAL.get(name, USUAL["vessel"])):
            yield finding
        if summary.get(f"{name}_pieces", 0) > MOST_PIECES:
            yield f"{name} is speckle, in more than {MOST_PIECES:,} pieces, and gets no links"
    box = bits["liver"].box() if "liver" in bits else None
    if box and any(side.start == 0 or side.stop == n for side, n in zip(box, bits["liver"].shape, strict=True)):
        yield "the liver reaches the edge of the scan"
    if not box and any(summary.get(f"{name}_links") for name in VESSELS):
        yield "links were made with no liver mask to confine them"
    if outside := sum(_OUTSIDE in row["review"] for row in lesion_rows):
        yield f"{outside} of {len(lesion_rows)} lesions lie outside the liver"
    if flagged := sum(row["review"] not in ("", _OUTSIDE) for row in lesion_rows):
        yield f"{flagged} of {len(lesion_rows)} lesions have an unusual size"
