"""The order in which cells are cut: rankers propose, and the shield keeps them within the blood budget."""

from collections.abc import Callable, Iterable
from itertools import chain, product

from ...kernels.cutting import Simulator

ALLOWANCE_ML = 16.07
"""The budget is the serpentine's loss and this much more."""
CANDIDATES = 4
ML_A_MINUTE = 200.0
"""The search gives up a minute to save this much blood."""
_DETOURS = ((0, 0), (2, 0), (6, 0), (60, 2))
"""For how many cuts a rollout keeps to the cells beside the tool, before it rejoins the serpentine; and the minutes
that this must gain. The shield often breaks a long detour off, which loses a small gain."""

Ranker = Callable[[Simulator, list[int]], Iterable[int]]
"""Given a copy of the cut so far and some candidates, the cells to cut next, best first. Any target may be named."""


def serpentine(simulator: Simulator, candidates: list[int]) -> list[int]:
    return [simulator.next_in_order]


def search(simulator: Simulator, candidates: list[int]) -> list[int]:
    """Rank by the time and blood of each candidate's best rollout. One stops once it cannot beat the best so far."""
    costs, bound = dict.fromkeys(candidates, float("inf")), float("inf")
    for (detour, handicap), cell in product(_DETOURS, candidates):
        minutes, blood = simulator.finish(cell, detour, ML_A_MINUTE, bound - handicap)
        costs[cell] = min(costs[cell], minutes + blood / ML_A_MINUTE + handicap)
        bound = min(bound, costs[cell])
    return sorted(candidates, key=costs.__getitem__)


RANKERS: dict[str, Ranker] = {"search": search, "serpentine": serpentine}


def baseline(start: Simulator) -> tuple[float, float]:
    """The serpentine's minutes and blood."""
    return start.finish(start.next_in_order)


def shielded(start: Simulator, ranker: Ranker = search) -> list[int]:
    """The cells to cut, in order. Whatever the ranker says, the cut is finished within the budget.

    The serpentine's own next cell is always safe, since the cell before it was checked with that very finish.
    """
    simulator, budget, order = start.copy(), baseline(start)[1] + ALLOWANCE_ML, []

    def is_safe(cell: int) -> bool:
        return simulator.is_target(cell) and (cell == simulator.next_in_order or simulator.finish(cell)[1] <= budget)

    while not simulator.is_done:
        ranked = ranker(simulator.copy(), simulator.candidates(CANDIDATES))
        order.append(simulator.cut(next(filter(is_safe, chain(ranked, [simulator.next_in_order])))).cell)
    return order
