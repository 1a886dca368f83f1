"""What a user can do to a mask. Each operation looks at the edited case, and says which voxels change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ...kernels import ball_dilation
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...kernels.vessels.bridging import KEPT_APART
from ...storage.errors import UsageError
from ...storage.grid import Array, Box, Grid, placed, widened
from ...storage.zarr.shards import read_array
from ..liver.structures import LESION_LAYER
from ..segmenting.clicks import Click
from ..volumes.strokes import stroke
from .applying import Structure
from .draft import Change, Edited, Step
from .saved import LinkDecision, Voxel

MOST_CLICKS, MOST_POINTS, WIDEST_BRUSH_MM = 50, 5000, 50

ClickSegmenter = Callable[[Any, Any, Sequence[Click]], tuple[Box, Array]]
"""From an image, its spacing and some clicks, to a box of the image and a mask in it."""


class _Operation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Brush(_Operation):
    """Paint or erase along a line of voxels."""

    op: Literal["brush"]
    structure: str
    points: list[Voxel] = Field(min_length=1, max_length=MOST_POINTS)
    radius_mm: float = Field(ge=0, le=WIDEST_BRUSH_MM)
    erase: bool = False
    flat_along: Literal[0, 1, 2] | None = None
    """The axis along which the brush is one voxel thick. Without one, it is a ball."""

    def step(self, now: Edited, _: ClickSegmenter) -> Step:
        grid, structure = now.case.grid, now.case.structure(self.structure)
        box, where = stroke(grid, _inside(grid, self.points), self.radius_mm, self.flat_along)
        title = f"{'Erase' if self.erase else 'Paint'} {structure.name}"
        return Step(
            title, list(_erased(now, structure, box, where) if self.erase else _painted(now, structure, box, where))
        )


class DeletePiece(_Operation):
    """Erase the connected piece that holds a voxel."""

    op: Literal["delete_piece"]
    structure: str
    voxel: Voxel

    def step(self, now: Edited, _: ClickSegmenter) -> Step:
        structure = now.case.structure(self.structure)
        if not (piece := _pieces(now, structure, _inside(now.case.grid, [self.voxel]))):
            raise UsageError(f"There is no {structure.name} at this place. Click inside it, or choose another mask.")
        return Step(f"Delete a piece of {structure.name}", list(_dissolved(now, structure, *piece)), focus=self.voxel)


class DeleteLesion(_Operation):
    """Erase a lesion, by its number in lesions.csv."""

    op: Literal["delete_lesion"]
    lesion: int

    def step(self, now: Edited, _: ClickSegmenter) -> Step:
        row = _numbered(now.case.results.get("lesions", ()), self.lesion - 1, f"lesion {self.lesion}")
        box, where = _cropped(Bits.of(now.layer(LESION_LAYER) == self.lesion))
        changes = list(_erased(now, now.case.structure("tumor"), box, where))
        return Step(f"Delete lesion {self.lesion}", changes, focus=voxel_of(now.case.grid, row, "centre"))


class DecideLink(_Operation):
    """Accept or reject a vessel link, by its place among the case's rows of bridges.csv, from 0."""

    op: Literal["link"]
    link: int
    accept: bool

    def step(self, now: Edited, _: ClickSegmenter) -> Step:
        """Where the rules refused a link that the user accepts, a tube is painted into the vessel's own mask."""
        grid, row = now.case.grid, _numbered(now.case.results.get("links", ()), self.link, f"link {self.link}")
        start, stop, changes = voxel_of(grid, row, "start"), voxel_of(grid, row, "stop"), ()
        if not row["accepted"] and row["reason"] != KEPT_APART:
            if not self.accept:
                raise UsageError("The rules left this gap open. If you have joined it, undo that or erase the tube.")
            radius = min(row["start_radius_mm"], row["stop_radius_mm"])
            changes = _painted(now, now.case.structure(row["vessel"]), *stroke(grid, np.array([start, stop]), radius))
        decision = LinkDecision(vessel=row["vessel"], start=start, stop=stop, accept=self.accept)
        title = f"{'Accept' if self.accept else 'Reject'} a link in {row['vessel']}"
        return Step(title, list(changes), [decision], focus=start)


class Clicks(_Operation):
    """Segment what the positive clicks are in. A piece of the mask that has clicks of both kinds is replaced."""

    op: Literal["clicks"]
    structure: str
    clicks: list[Click] = Field(min_length=1, max_length=MOST_CLICKS)

    def step(self, now: Edited, segment: ClickSegmenter) -> Step:
        case, structure = now.case, now.case.structure(self.structure)
        voxels, signs = _inside(case.grid, [c.voxel for c in self.clicks]), np.array([c.positive for c in self.clicks])
        if not case.pictures:
            raise UsageError("This case has masks and no scan, so clicks have nothing to follow. Use the brush.")
        if not signs.any():
            raise UsageError("A negative click only says what to leave out. Click inside the lesion first.")
        replaced = _pieces(now, structure, voxels[signs], voxels[~signs]) if not signs.all() else None
        changes = [*(_dissolved(now, structure, *replaced) if replaced else ())]
        box, mask = segment(case.pictures[0], case.grid.spacing, self.clicks)
        changes += _painted(now, structure, box, mask)
        title = f"{'Redraw' if replaced else 'Segment'} {mask.sum() * case.grid.voxel_ml:,.1f} mL of {structure.name}"
        return Step(title, changes, focus=self.clicks[0].voxel)


class Restore(_Operation):
    """Bring the masks back to a saved version. Version 0 is how the job made them."""

    op: Literal["restore"]
    version: int = Field(ge=0)

    def step(self, now: Edited, _: ClickSegmenter) -> Step:
        saved, changes = now.case.corrections, []
        if self.version > saved.number:
            raise UsageError(f"There is no version {self.version}. The latest is {saved.number}.")
        paths = saved.originals | (then := saved.until(self.version)).layers
        for layer in now.case.editable:
            old = Edited(now.case, ()).layer(layer)
            if layer in saved.layers:
                old = read_array(paths[layer], {}) if layer in paths else np.zeros_like(old)
            if (differs := Bits.of(old != now.layer(layer))).any():
                box, where = _cropped(differs)
                changes.append(Change(layer, box, where, old[box].copy()))
        return Step(f"Go back to version {self.version}", changes, then.links, forgets_links=True)


Operation = Annotated[Brush | DeletePiece | DeleteLesion | DecideLink | Clicks | Restore, Field(discriminator="op")]


def step_of(operations: Sequence[Operation], now: Edited, segment: ClickSegmenter) -> Step:
    """Several operations, each after the one before, as one step."""
    steps: list[Step] = []
    for operation in operations:
        steps.append(operation.step(Edited(now.case, [*now.steps, *steps]), segment))
    forgets = max((n for n, step in enumerate(steps) if step.forgets_links), default=0)
    changes, links = [c for step in steps for c in step.changes], [k for step in steps[forgets:] for k in step.links]
    whole = Step("; ".join(step.title for step in steps), changes, links, steps[forgets].forgets_links)
    return replace(whole, focus=steps[0].focus)


def voxel_of(grid: Grid, row: dict[str, Any], point: str) -> Voxel:
    """The voxel at a point that a row of lesions.csv or bridges.csv gives in LPS."""
    z, y, x = np.rint(grid.index([row[f"{point}_{axis}_mm"] for axis in "lps"])[0]).astype(int).tolist()
    return z, y, x


def _numbered(rows: Sequence[dict[str, Any]], place: int, name: str) -> dict[str, Any]:
    if not 0 <= place < len(rows):
        raise UsageError(f"This case has no {name}. It has {len(rows)} in all.")
    return rows[place]


def _inside(grid: Grid, voxels: Sequence[Voxel]) -> Array:
    if outside := [v for v in voxels if not all(0 <= at < n for at, n in zip(v, grid.shape, strict=True))]:
        raise UsageError(f"The voxel {outside[0]} is outside the scan, whose shape along z, y, x is {grid.shape}.")
    return np.array(voxels)


def _cropped(bits: Bits) -> tuple[Box, Array]:
    box = bits.box()
    assert box is not None
    return box, bits.crop(box).unpack()


def _pieces(now: Edited, structure: Structure, *groups: Array) -> tuple[Box, Array] | None:
    """The 26-connected pieces of a structure that hold a voxel of every group."""
    bits = Bits.of(now.layer(structure.layers[-1]) == structure.value)
    pieces = Components.of(bits)
    first, lengths, owners = pieces.listed()

    def owner(voxel: Array) -> list[int]:
        along = voxel[2] - first[:, 2]
        return owners[(first[:, :2] == voxel[:2]).all(axis=1) & (along >= 0) & (along < lengths)].tolist()

    found = set.intersection(*({number for voxel in group for number in owner(voxel)} for group in groups))
    return _cropped(pieces.select(np.array(sorted(found)))) if found else None


def _painted(now: Edited, structure: Structure, box: Box, where: Array) -> Iterator[Change]:
    """A structure that has a second layer can lie under others, so in the first it takes only empty voxels."""
    for layer in structure.layers if where.any() else ():
        free = where if layer == structure.layers[-1] else where & (now.layer(layer, box) == 0)
        yield Change(layer, box, free, structure.value)


def _dissolved(now: Edited, structure: Structure, box: Box, where: Array) -> Iterator[Change]:
    """Erase a whole piece. In a shared label map it becomes what most surrounds it, so that it leaves no hole."""
    around, main = widened(box, 1, now.case.grid.shape), structure.layers[0]
    piece = placed(where, box, around)
    commonest = int(np.bincount(now.layer(main, around)[ball_dilation(piece, 1) & ~piece], minlength=1).argmax())
    has_no_other_layer = any(own.value == commonest and own.layers == (main,) for own in now.case.structures)
    return _erased(now, structure, box, where, commonest if has_no_other_layer else 0)


def _erased(now: Edited, structure: Structure, box: Box, where: Array, fill: int = 0) -> Iterator[Change]:
    """Where the structure covered another in a shared label map, that one shows again."""
    for layer in structure.layers:
        under = np.full(where.shape, fill if layer == structure.layers[0] else 0, np.uint16)
        for other in now.case.structures:
            if other != structure and other.layers[0] == layer != other.layers[-1]:
                under[now.layer(other.layers[-1], box) == other.value] = other.value
        yield Change(layer, box, where & (now.layer(layer, box) == structure.value), under if under.any() else 0)
