"""Choose the order in which cells are cut. A ranker proposes cells, and `shielded` enforces the blood budget."""

from collections.abc import Callable, Iterable
from itertools import chain, product

from ....kernels.cutting import Simulator

ALLOWANCE_ML = 16.07
"""The blood budget is the loss of the serpentine order plus this much."""
CANDIDATES = 4
ML_A_MINUTE = 200.0
"""The search accepts one more minute of cutting to save this much blood."""
_DETOURS = ((0, 0), (2, 0), (6, 0), (60, 2))
"""The simulated finishes ("rollouts") that the search tries from each candidate.

Each is a number of cuts that stay beside the tool before it rejoins the serpentine, and the minutes that it must gain
to be preferred. A long detour must gain more, because the blood budget often ends it early.
"""

Ranker = Callable[[Simulator, list[int]], Iterable[int]]
"""Given a copy of the simulator and some candidate cells, returns the cells to cut next, best first.

It may name any cell that can be cut now, not only a candidate.
"""


def serpentine(simulator: Simulator, candidates: list[int]) -> list[int]:
    """The ranker that goes row by row, in alternating directions."""
    return [simulator.next_in_order]


def search(simulator: Simulator, candidates: list[int]) -> list[int]:
    """Rank candidates by the time and blood of their best simulated finish. A finish is dropped once it cannot win."""
    costs, bound = dict.fromkeys(candidates, float("inf")), float("inf")
    for (detour, handicap), cell in product(_DETOURS, candidates):
        minutes, blood = simulator.finish(cell, detour, ML_A_MINUTE, bound - handicap)
        costs[cell] = min(costs[cell], minutes + blood / ML_A_MINUTE + handicap)
        bound = min(bound, costs[cell])
    return sorted(candidates, key=costs.__getitem__)


RANKERS: dict[str, Ranker] = {"search": search, "serpentine": serpentine}


def baseline(start: Simulator) -> tuple[float, float]:
    """The minutes and millilitres of blood of the serpentine order."""
    return start.finish(start.next_in_order)


def shielded(start: Simulator, ranker: Ranker = search) -> list[int]:
    """The cells to cut, in order. Whatever the ranker says, the cut is finished within the blood budget.

    A cell is accepted only if finishing in serpentine order after it stays within the budget. The serpentine's own next
    cell is therefore always acceptable.
    """
    simulator, budget, order = start.copy(), baseline(start)[1] + ALLOWANCE_ML, []

    def is_safe(cell: int) -> bool:
        return simulator.is_target(cell) and (cell == simulator.next_in_order or simulator.finish(cell)[1] <= budget)

    while not simulator.is_done:
        ranked = ranker(simulator.copy(), simulator.candidates(CANDIDATES))
        order.append(simulator.cut(next(filter(is_safe, chain(ranked, [simulator.next_in_order])))).cell)
    return order


def nearest_first(start: Simulator) -> list[int]:
    """The cells to cut, in order, where blood cannot be simulated: an exposed vessel, or else the nearest cell.

    The serpentine, and a search that rejoins it, would cross the cut again for every row that a hole or a bay divides.
    """
    simulator, order = start.copy(), []

    def effort(cell: int) -> tuple[bool, int, int]:
        return simulator.vessels[cell] < 0, len(simulator.copy().cut(cell).travel), cell

    while not simulator.is_done:
        order.append(simulator.cut(min(simulator.candidates(CANDIDATES), key=effort)).cell)
    return order
