"""The contrast phase of each stack in a series, and what that rests on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import CaseError
from ..parts import Part
from ..series import Series

_DELAYS_S = {"arterial": (5, 45), "portal_venous": (55, 110), "delayed": (150, 1800)}
_TISSUE_HU = (0, 200)
_VESSEL_HU = 220
_CLEAR_RISE_HU = 10


def with_phases(stacks: Sequence[Series], part: Part) -> list[Series]:
    """A description fits a lone stack. Passes of one series are told apart by the clock, or else by their pixels."""
    described = part.phase if part.phase != "multi" and len(stacks) == 1 else None
    found = [(described, "description") if described else (_by_delay(s, part), "timing") for s in stacks]
    if part.phase == "multi" and len(stacks) >= 3 and not any(phase for phase, _ in found):
        found = [(phase, "enhancement") for phase in _by_enhancement(stacks)]
    return [
        replace(stack, traits=replace(stack.traits, phase=phase, phase_from=evidence)) if phase else stack
        for stack, (phase, evidence) in zip(stacks, found, strict=True)
    ]


def _by_delay(stack: Series, part: Part) -> str | None:
    if part.injection is None:
        return None
    delay = (stack.frames["time"].min() - part.injection) % 86400
    return next((phase for phase, (low, high) in _DELAYS_S.items() if low <= delay <= high), None)


def _by_enhancement(stacks: Sequence[Series]) -> list[str | None]:
    """Soft tissue is brightest in the portal venous pass. Before it, the arteries are brightest in the arterial one."""
    unknown: list[str | None] = [None] * len(stacks)
    heights = [stack.frames["position"][:, 2] for stack in stacks]
    low, high = max(z.min() for z in heights), min(z.max() for z in heights)
    tissue, vessels = [], []
    for stack, z in zip(stacks, heights, strict=True):
        nearest = [np.abs(z - level).argmin() for level in np.linspace(low, high, 6)[1:-1]]
        try:
            hu = np.array(list(stack.decode(stack.frames[nearest], {})))
        except CaseError:
            return unknown
        soft = hu[(hu > _TISSUE_HU[0]) & (hu < _TISSUE_HU[1])]
        tissue.append(soft.mean() if soft.size else 0)
        vessels.append(np.count_nonzero(hu > _VESSEL_HU) / hu.size)
    portal = int(np.argmax(tissue))
    if low >= high or tissue[portal] - tissue[0] < _CLEAR_RISE_HU:
        return unknown
    arterial = int(np.argmax(vessels[:portal]))
    between, after = portal - arterial - 1, len(stacks) - portal - 1
    return [*unknown[:arterial], "arterial", *["late_arterial"] * between, "portal_venous", *["delayed"] * after]
