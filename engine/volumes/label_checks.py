"""Whether a scan's labels can be its own: named by its data set, and lying in the body."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...storage.errors import CaseError, Doubt
from ...storage.grid import Box

_AIR_BELOW_HU = -850
_TISSUE_ABOVE_HU = -500
_WHOLLY = 0.95
"""Noise lifts a few voxels of air above any limit."""
_PLANES = 9
_ORGAN = "liver|spleen|kidney|pancreas|heart|brain|aorta|prostate"
_SOLID = re.compile(rf"((left|right|[lr])[\W_]+)?({_ORGAN})s?([\W_]+(left|right|[lr]|mask))?")

Plane = Callable[[Box], Array]
"""A structure's booleans in a box that is one slice thick."""


def check_named(values: Iterable[int], named: Collection[int], subject: str) -> None:
    """Where a data set names its classes, a label map may hold no other value."""
    if named and (strange := sorted({*values} - {*named})):
        cause = f"it holds the label {', '.join(map(str, strange[:5]))}, which dataset.json does not name"
        raise CaseError(subject, cause, "Renumber the mask, or add the label to dataset.json.")


def check_in_body(image: Array, structures: Mapping[str, tuple[Box, Plane]], subject: str) -> list[str]:
    """Refuse labels that all lie in the air around the patient, and a solid organ in any air. Returns lesser doubts.

    `structures` gives each name with the box around its voxels. Most are cleared by their middle slice.
    """
    places = {name: _place(image, box, plane) for name, (box, plane) in structures.items()}
    outside = [name for name, place in places.items() if place == "outside"]
    organs = [name for name, place in places.items() if place != "tissue" and _SOLID.fullmatch(name.casefold())]
    if wrong := organs or outside * (len(outside) == len(places)):
        remedy = "Check that the mask is this scan's, and that it is not flipped or shifted."
        raise CaseError(subject, f"its mask of {', '.join(wrong[:5])} lies wholly in air", remedy)
    return [Doubt(f"its mask of {', '.join(outside)} lies wholly in the air outside the body")] * bool(outside)


def _place(image: Array, box: Box, plane: Plane) -> str:
    """One of "tissue", "inside" for air that tissue surrounds, as in an airway, and "outside"."""
    levels = np.linspace(box[0].start, box[0].stop - 1, _PLANES).round().astype(int)
    surrounded = []
    for z in dict.fromkeys(np.roll(levels, -(_PLANES // 2)).tolist()):
        inside = plane((level := slice(z, z + 1), *box[1:]))[0]
        if not inside.any():
            continue
        if np.mean(to_host(image[level, box[1], box[2]])[0][inside] < _AIR_BELOW_HU) < _WHOLLY:
            return "tissue"
        tissue = to_host(image[level, 0 : image.shape[1], 0 : image.shape[2]])[0] > _TISSUE_ABOVE_HU
        sides = [np.logical_or.accumulate(tissue, axis) for axis in (0, 1)]
        sides += [np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis) for axis in (0, 1)]
        surrounded.append(np.sum(sides, axis=0)[box[1:]][inside] >= 3)
    return "inside" if np.concatenate(surrounded).mean() > 0.5 else "outside"
