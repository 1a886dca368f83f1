"""Mend the vessels of one case and measure its structures and lesions. Nothing here reads or writes a file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from ...kernels import Link, audit_gaps
from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...storage.grid import Box, Grid
from .lesions import Lesions, Shape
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
    *("axial_diameter_mm", "short_axis_mm", "mean_hu", "sd_hu", "widest_slice"),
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
class Attenuation:
    """A scan's HU on the grid of the masks."""

    read: Callable[[Box], Array]
    trusted: tuple[float, float]
    """A lesion with a voxel outside this range gets no HU, since the scan was clipped there."""


@dataclass(frozen=True)
class Analysis:
    """The mended masks of one case, and its rows of cases.csv, lesions.csv and bridges.csv."""

    masks: dict[str, Array]
    """The original masks, followed by the mended vessels."""
    lesions: Lesions | None
    summary: Row
    lesion_rows: list[Row]
    link_rows: list[Row]


def analyse(
    originals: Mapping[str, Array],
    grid: Grid,
    bridged: Sequence[str],
    min_lesion_voxels: int,
    scan: Attenuation | None = None,
    first_slice: int = 0,
    apart: Mapping[str, Sequence[Array]] | None = None,
) -> Analysis:
    """Mend the vessels named in `bridged`, in that order, and measure every structure.

    The masks are booleans on `grid`, on either device. A structure without a mask is not measured.
    `first_slice` is the number of the grid's first slice in the stored image. `apart` is as for `audit_gaps`.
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
        masks[mended(name)], links = audit_gaps(masks[name], grid.spacing, inside, avoid, (apart or {}).get(name, ()))
        bits[mended(name)] = Bits.of(masks[mended(name)])
        link_rows += _link_rows(name, links, grid)
    summary: Row = {f"{name}_ml": _ml(mask.count(), grid) for name, mask in bits.items()}
    if inside is not None and pieces:
        within = _within_liver(bits)
        summary |= {f"{name}_in_liver_ml": _ml(count, grid) for name, count in within.items()}
    summary |= {f"{name}_pieces": count for name, count in pieces.items()}
    for name in bridged:
        summary[f"{name}_links"] = sum(row["vessel"] == name and row["accepted"] for row in link_rows)
    lesions = Lesions.of(bits["tumor"], grid, min_lesion_voxels) if "tumor" in bits else None
    rows = _lesion_rows(lesions, bits, summary, scan, first_slice) if lesions else []
    if lesions:
        summary |= {"lesions": len(rows), "fragments": lesions.fragments}
        for key in ("diameter_mm", "axial_diameter_mm"):
            summary[f"largest_{key}"] = max((row[key] for row in rows), default=None)
        for key in (f"{name}_distance_mm" for name in VESSELS if name in bits):
            summary[key] = min((row[key] for row in rows if row[key] is not None), default=None)
    summary["review"] = "; ".join(_findings(summary, rows, bits))
    return Analysis(masks, lesions, summary, rows, link_rows)


def _ml(voxels: int, grid: Grid) -> float:
    return round(voxels * grid.voxel_ml, 6)


def _within_liver(bits: Mapping[str, Bits]) -> dict[str, int]:
    """How many voxels of each vessel have liver tissue both above and below them, or both in front and behind.

    This holds whether the liver mask covers its vessels, has holes for them, or takes in the cava as a label map does.
    """
    box = bits["liver"].box()
    assert box
    vessels = {name: bits[name].crop(box).on_host().words for name in VESSELS if name in bits}
    tissue = bits["liver"].crop(box).on_host().words & ~np.bitwise_or.reduce(list(vessels.values()))
    between = np.zeros_like(tissue)
    for axis in (0, 1):
        before, after = (np.bitwise_or.accumulate(words, axis) for words in (tissue, np.flip(tissue, axis)))
        between |= before & np.flip(after, axis)
    return {name: int(np.bitwise_count(words & between).sum()) for name, words in vessels.items()}


def _position(name: str, point: Array) -> Row:
    return {f"{name}_{axis}_mm": value for axis, value in zip("lps", point.round(4).tolist(), strict=True)}


def _lesion_rows(
    lesions: Lesions, bits: Mapping[str, Bits], summary: Row, scan: Attenuation | None, first_slice: int
) -> list[Row]:
    """The report shows the cells in this order."""
    rows, shapes = [], lesions.shapes()
    for number, (size, shape) in enumerate(zip(lesions.sizes.tolist(), shapes, strict=True), 1):
        row: Row = {"lesion": number, "volume_ml": _ml(size, lesions.grid)}
        row |= {key: round(float(np.linalg.norm(ends[0] - ends[1])), 4) for key, ends in _lines(shape).items()}
        flags = (_unusual(key, row[key], USUAL[key]) for key in ("volume_ml", "diameter_mm"))
        rows.append(row | {"review": "; ".join(filter(None, flags))})
    for row, hu in zip(rows, _hu(lesions, scan) if scan and rows else (), strict=False):
        row |= hu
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
    for row, shape, size in zip(rows, shapes, lesions.sizes.tolist(), strict=True):
        row |= {"widest_slice": first_slice + shape.widest_slice, "voxels": size, **_position("centre", shape.centre)}
        row |= {key.replace("_mm", "_ends"): ends.round(6).tolist() for key, ends in _lines(shape).items()}
    return rows


def _lines(shape: Shape) -> dict[str, Array]:
    return {"axial_diameter_mm": shape.long_axis, "short_axis_mm": shape.short_axis, "diameter_mm": shape.diameter}


def _hu(lesions: Lesions, scan: Attenuation) -> Iterator[Row]:
    """The mean and standard deviation of each lesion's voxels."""
    numbers = to_host(lesions.runs.labels())
    hu, owners = scan.read(lesions.box)[inside := numbers > 0].astype(float), numbers[inside] - 1
    means = np.bincount(owners, hu) / lesions.sizes
    deviations = np.sqrt(np.bincount(owners, (hu - means[owners]) ** 2) / lesions.sizes)
    clipped = np.bincount(owners, ~((scan.trusted[0] < hu) & (hu < scan.trusted[1])))
    for mean, deviation, is_clipped in zip(means.tolist(), deviations.tolist(), clipped, strict=True):
        yield (
            {"mean_hu": None, "sd_hu": None}
            if is_clipped
            else {"mean_hu": round(mean, 3), "sd_hu": round(deviation, 3)}
        )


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
        key = f"{name}_in_liver_ml" if f"{name}_in_liver_ml" in summary else f"{name}_ml"
        if finding := _unusual(key, summary[key], USUAL.get(name, USUAL["vessel"])):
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
