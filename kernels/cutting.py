"""Simulate cutting through a sheet of cells, one at a time, under a vascular clamp that opens on a schedule.

Each step depends on the last, so this runs on the CPU only. Time and blood are counted in integers, so that a predicted
finish and the real one agree exactly.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import ndimage

from .backend.cpu import Partial
from .backend.vocabulary import Array, Body

CELL_MM = 4.0
STEP_SECONDS = 4.17
CLAMPED_MINUTES, RELEASED_MINUTES = 15, 5
FLOW_PER_MM2, MOST_FLOW = 14.875, 1190.0
"""While the clamp is open: the mL lost a minute for each mm² of exposed vessel, and the most in all."""
SHEET_CELLS, SHEET_VESSELS, MOST_VESSEL_CELLS = (480, 1200), (4, 8), 4
"""The sheets for which these constants were made: their cells, their vessels, and the most cells in a vessel."""

_TICKS_A_MINUTE = 6000
_STEP = round(STEP_SECONDS * _TICKS_A_MINUTE / 60)
_CLAMPED, _CYCLE = CLAMPED_MINUTES * _TICKS_A_MINUTE, (CLAMPED_MINUTES + RELEASED_MINUTES) * _TICKS_A_MINUTE
_FLOW_CELLS = round(MOST_FLOW / (FLOW_PER_MM2 * CELL_MM**2))
_ML = FLOW_PER_MM2 * CELL_MM**2 / _TICKS_A_MINUTE
"""The blood lost by one exposed cell in one tick."""

# Columns of the table of cells, which are numbered in serpentine order. A vessel is known by its first cell.
_SIDES, _RINGS, _ROW, _COLUMN, _VESSEL, _NEXT, _ENTRY, _WORK, _COLUMNS = 0, 4, 8, 9, 10, 11, 12, 13, 14
# A state is these counters, a mark for each cell, and for each vessel the uncut cells of its ring.
_HERE, _STEPS, _BLOOD, _EXPOSED, _PLAIN_LEFT, _FIRST, _MARKS = range(7)
_UNCUT, _TARGET, _CUT = range(3)
_OPEN = -1
"""Replaces the count of uncut cells around a vessel, once the vessel is exposed."""


class Move(NamedTuple):
    """What the tool did to cut one cell."""

    travel: list[int]
    """The cut cells that it crossed on the way, with -1 for each step made with the tool lifted."""
    cell: int
    """The cell that was cut or sealed."""
    steps: int
    """The time steps spent at the cell itself."""
    exposed: int
    """The number of vessel cells that were exposed throughout."""


class Simulator:
    """A cut in progress through a sheet of 4 mm cells. Cells are numbered in serpentine order.

    That order goes row by row, in alternating directions. A target is a cell that may be cut next.

    Args:
        tissue: A 2-D boolean map of the cells to cut.
        vessel: A boolean map of the same shape. Its cells are sealed, and bleed while they are exposed and the clamp is
            open.
        longest_seal: The most steps that sealing a vessel may take. By default a large one takes a step for each cell.

    >>> simulator = Simulator(np.ones((3, 4), bool), np.zeros((3, 4), bool))
    >>> while not simulator.is_done:
    ...     move = simulator.cut(simulator.next_in_order)
    >>> simulator.steps, simulator.blood_ml
    (12, 0.0)
    """

    def __init__(self, tissue: Array, vessel: Array, longest_seal: int | None = None) -> None:
        if tissue.ndim != 2 or vessel.shape != tissue.shape or not tissue.any():
            raise ValueError("expected two 2-D maps of one shape, with some tissue")
        self._cells = cells = _table(tissue.astype(bool), np.logical_and(tissue, vessel))
        cells[:, _WORK] = cells[:, _WORK].clip(1, longest_seal)
        self.places: Array = cells[:, _ROW : _COLUMN + 1].copy()
        """The row and column of each cell."""
        self.vessels: Array = cells[:, _VESSEL].copy()
        """For each cell, the number of its vessel's first cell, or -1 for plain tissue."""
        rings = cells[:, _RINGS:_ROW]
        self._state = np.zeros(_MARKS + 2 * len(cells), np.int64)
        self._state[[_HERE, _PLAIN_LEFT]] = -1, np.count_nonzero(self.vessels < 0)
        self._state[_MARKS + len(cells) :] = np.bincount(rings[rings >= 0], minlength=len(cells))
        self._work = np.zeros((4, max(len(cells), sum(tissue.shape)) + 1), np.int64)
        self._spare = self._state.copy()
        self._calls: dict[Body, Partial] = {}
        self._call(_move, -1)

    def copy(self) -> "Simulator":
        """An independent copy of the cut so far. Use it on the same thread, since the two share working memory."""
        other = copy(self)
        other._state, other._calls = self._state.copy(), {}
        return other

    @property
    def here(self) -> int:
        """The cell that the tool is at, or -1 before the first cut."""
        return int(self._state[_HERE])

    @property
    def steps(self) -> int:
        """The time so far, in steps of 4.17 seconds."""
        return int(self._state[_STEPS])

    @property
    def minutes(self) -> float:
        """The time so far, in minutes."""
        return self.steps * STEP_SECONDS / 60

    @property
    def blood_ml(self) -> float:
        """The blood lost so far, in millilitres."""
        return int(self._state[_BLOOD]) * _ML

    @property
    def is_done(self) -> bool:
        """Whether every cell has been cut or sealed."""
        return self.next_in_order == len(self._cells)

    @property
    def next_in_order(self) -> int:
        """The target that the serpentine order would take next."""
        return int(self._state[_FIRST])

    @property
    def is_cut(self) -> Array:
        """For each cell, whether it has been cut or sealed."""
        return self._marks == _CUT

    @property
    def targets(self) -> Array:
        """Every cell that may be cut next."""
        return np.flatnonzero(self._marks == _TARGET)

    @property
    def _marks(self) -> Array:
        return self._state[_MARKS : _MARKS + len(self._cells)]

    def is_target(self, cell: object) -> bool:
        """Whether a cell may be cut next.

        Args:
            cell: A cell's number. Anything else gives False.
        """
        if not (isinstance(cell, int | np.integer) and 0 <= int(cell) < len(self._cells)):
            return False
        return bool(self._state[_MARKS + int(cell)] == _TARGET)

    def candidates(self, count: int) -> list[int]:
        """Some targets: the serpentine's first, and then the nearest, with an exposed vessel if there is one.

        Args:
            count: The most that are wanted.
        """
        found = np.empty(count, np.int64)
        return found[: self._call(_nearest, found)].tolist()

    def cut(self, cell: int) -> Move:
        """Travel to a target, and cut it or seal its vessel.

        Args:
            cell: The target's number.
        """
        self._check(cell)
        before, exposed = self.steps, int(self._state[_EXPOSED])
        distance = self._call(_move, int(cell))
        travel = self._work[3, : distance - 1].tolist()
        return Move(travel, int(cell), self.steps - before - len(travel), exposed)

    def finish(
        self, cell: int, detour: int = 0, ml_a_minute: float = np.inf, bound: float = np.inf
    ) -> tuple[float, float]:
        """Predict the total minutes and mL of blood if a cell is cut next, and the rest in serpentine order.

        Args:
            cell: The target to cut next.
            detour: For this many cuts, a target beside the tool goes before the serpentine's.
            ml_a_minute: The blood that costs as much as one minute, for `bound`.
            bound: In minutes. If minutes + blood / `ml_a_minute` would exceed it, stop early and return infinities.
        """
        self._check(cell)
        weight, limit = _ML / ml_a_minute * 60 / STEP_SECONDS, bound * 60 / STEP_SECONDS
        if not self._call(_roll, int(cell), (detour, weight, limit)):
            return np.inf, np.inf
        return int(self._spare[_STEPS]) * STEP_SECONDS / 60, int(self._spare[_BLOOD]) * _ML

    def follow(self, cells: Iterable[int]) -> list[Move]:
        """Cut several cells in turn, and return the moves.

        Args:
            cells: Their numbers. Each must be a target when its turn comes.
        """
        return [self.cut(cell) for cell in cells]

    def _call(self, body: Body, *args: Any) -> Any:
        if body not in self._calls:
            self._calls[body] = Partial(body, self._cells, self._state, self._work, *[self._spare] * (body is _roll))
        return self._calls[body](*args)

    def _check(self, cell: int) -> None:
        if not self.is_target(cell):
            raise ValueError(f"cell {cell} cannot be cut next")


def blood_by_step(exposed: Array) -> Array:
    """The millilitres lost by the end of each step, given the vessel cells that are open during each."""
    ends = np.arange(len(exposed) + 1) * _STEP
    return np.cumsum(np.minimum(exposed, _FLOW_CELLS) * np.diff(_released(ends))) * _ML


def _table(tissue: Array, vessel: Array) -> Array:
    """The table of cells: for each, its four neighbours, the vessels around it, its place, its vessel and its steps."""
    places = np.argwhere(tissue)
    rows, columns = places.T
    places = places[np.lexsort((np.where((rows - rows[0]) % 2, -columns, columns), rows))]
    numbers = np.full(np.add(tissue.shape, 2), -1)
    numbers[tuple((places + 1).T)] = np.arange(len(places))

    def beside(*offsets: tuple[int, int]) -> Array:
        return np.column_stack([numbers[tuple((places + 1 + offset).T)] for offset in offsets])

    cells = np.full((len(places), _COLUMNS), -1, np.int64)
    cells[:, _ROW : _COLUMN + 1] = places
    cells[:, _SIDES:_RINGS] = sides = beside((-1, 0), (0, -1), (0, 1), (1, 0))
    labelled, count = cast(tuple[Array, int], ndimage.label(vessel, np.ones((3, 3))))
    labels = labelled[tuple(places.T)]
    for label in range(1, count + 1):
        members = np.flatnonzero(labels == label)
        cells[members, _VESSEL], cells[members[:-1], _NEXT] = members[0], members[1:]
        cells[members, _WORK] = len(members) if len(members) == 1 or len(members) > MOST_VESSEL_CELLS else 3
    around = np.hstack([sides, beside((-1, -1), (-1, 1), (1, -1), (1, 1))])
    vessels = np.sort(np.where((around >= 0) & (labels == 0)[:, None], cells[around, _VESSEL], -1))
    vessels[:, 1:][np.diff(vessels) == 0] = -1
    cells[:, _RINGS:_ROW] = np.sort(vessels)[:, ::-1][:, :4]
    is_rim = (sides < 0).any(axis=1)
    cells[:, _ENTRY] = np.lexsort((labels > 0, ~is_rim))
    return cells


def _released(ticks: Any) -> Any:
    """How many of the first `ticks` are spent with the clamp open."""
    late = ticks % _CYCLE - _CLAMPED
    return ticks // _CYCLE * (_CYCLE - _CLAMPED) + late * (late > 0)


def _offer(state: Array, cell: Any) -> None:
    """Make a cell a target."""
    state[_MARKS + cell] = _TARGET
    state[_FIRST] = min(state[_FIRST], cell)


def _touches(cells: Array, state: Array, cell: Any) -> bool:
    """Whether a cell shares a side with one that is cut."""
    found = False
    for side in range(4):
        found |= cells[cell, side] >= 0 and state[_MARKS + cells[cell, side]] == _CUT
    return found


def _expose(cells: Array, state: Array, vessel: Any) -> None:
    """Open a vessel: it starts to bleed, and its cells beside the cut become targets."""
    state[_MARKS + len(cells) + vessel] = _OPEN
    while vessel >= 0:
        state[_EXPOSED] += 1
        if _touches(cells, state, vessel):
            _offer(state, vessel)
        vessel = cells[vessel, _NEXT]


def _clear(cells: Array, state: Array, cell: Any) -> None:
    """Mark a cell as cut, and make targets of its neighbours."""
    state[_MARKS + cell] = _CUT
    for side in range(4):
        other = cells[cell, side]
        if other >= 0 and state[_MARKS + other] == _UNCUT:
            vessel = cells[other, _VESSEL]
            if vessel < 0 or state[_MARKS + len(cells) + vessel] == _OPEN:
                _offer(state, other)


def _unblock(cells: Array, state: Array) -> None:
    """When no target is left, expose a vessel that is in the way, or else begin on another island of tissue."""
    cell = 0
    while cell < len(cells) and (state[_MARKS + cell] == _CUT or not _touches(cells, state, cell)):
        cell += 1
    if cell == len(cells):
        entry = 0
        while entry < len(cells) and state[_MARKS + cells[entry, _ENTRY]] == _CUT:
            entry += 1
        if entry == len(cells):
            return
        cell = cells[entry, _ENTRY]
    vessel = cells[cell, _VESSEL]
    if vessel >= 0 and state[_MARKS + len(cells) + vessel] != _OPEN:
        _expose(cells, state, vessel)
    _offer(state, cell)


def _start_search(state: Array, work: Array) -> Any:
    """Begin a breadth-first search at the tool, and return its number.

    The rows of `work` are the search that last saw each cell, the queue, each cell's parent, and a path.
    """
    stamp = work[0, -1] = work[0, -1] + 1
    work[0, state[_HERE]], work[1, 0] = stamp, state[_HERE]
    return stamp


def _distance(cells: Array, state: Array, work: Array, target: Any) -> Any:
    """The steps to a target, the last of them into it; negative if no path over cut cells leads there."""
    here = state[_HERE]
    if here < 0:
        return 1
    apart = abs(cells[here, _ROW] - cells[target, _ROW]) + abs(cells[here, _COLUMN] - cells[target, _COLUMN])
    if apart == 1:
        return 1
    stamp, head, tail = _start_search(state, work), 0, 1
    while head < tail and work[0, target] != stamp:
        cell, head = work[1, head], head + 1
        for side in range(4):
            other = cells[cell, side]
            if other >= 0 and work[0, other] != stamp:
                work[0, other], work[2, other] = stamp, cell
                if state[_MARKS + other] == _CUT:
                    work[1, tail], tail = other, tail + 1
    if work[0, target] != stamp:
        return -apart
    count, cell = 1, work[2, target]
    while cell != here:
        count, cell = count + 1, work[2, cell]
    return count


def _advance(cells: Array, state: Array, work: Array, cell: Any) -> Any:
    """Cut a target. Returns its distance, negative if the tool had to be lifted."""
    distance, vessel, before = _distance(cells, state, work, cell), cells[cell, _VESSEL], state[_STEPS]
    state[_STEPS] += abs(distance) + cells[cell, _WORK] - 1
    if state[_EXPOSED]:
        ticks = _released(state[_STEPS] * _STEP) - _released(before * _STEP)
        state[_BLOOD] += min(state[_EXPOSED], _FLOW_CELLS) * ticks
    state[_HERE] = cell
    if vessel < 0:
        state[_PLAIN_LEFT] -= 1
        _clear(cells, state, cell)
        ring = _RINGS
        while ring < _ROW and cells[cell, ring] >= 0:
            count = _MARKS + len(cells) + cells[cell, ring]
            if state[count] == 1:
                _expose(cells, state, cells[cell, ring])
            elif state[count] != _OPEN:
                state[count] -= 1
            ring += 1
    while vessel >= 0:
        state[_EXPOSED] -= 1
        _clear(cells, state, vessel)
        vessel = cells[vessel, _NEXT]
    _find_first(cells, state)
    return distance


def _find_first(cells: Array, state: Array) -> None:
    first = state[_FIRST]
    while first < len(cells) and state[_MARKS + first] != _TARGET:
        first += 1
    state[_FIRST] = first
    if first == len(cells):
        _unblock(cells, state)


def _move(cells: Array, state: Array, work: Array, cell: Any) -> Any:
    """As `_advance`, and write the path into `work`. With a cell of -1, only make the first target."""
    if cell < 0:
        _find_first(cells, state)
        return 0
    distance = _advance(cells, state, work, cell)
    for step in range(distance - 2, -1, -1):
        cell = work[3, step] = work[2, cell]
    for step in range(-distance - 1):
        work[3, step] = -1
    return abs(distance)


def _roll(cells: Array, state: Array, work: Array, end: Array, cell: Any, terms: Any) -> bool:
    """Finish the cut in `end`, a copy of the state. Returns False as soon as its cost must exceed the limit."""
    detour, weight, limit = terms
    for n in range(state.size):
        end[n] = state[n]
    while cell < len(cells):
        _advance(cells, end, work, cell)
        if end[_STEPS] + end[_PLAIN_LEFT] + weight * end[_BLOOD] > limit:
            return False
        cell, detour = _beside(cells, end) if detour > 0 else end[_FIRST], detour - 1
    return True


def _beside(cells: Array, state: Array) -> Any:
    """The first target next to the tool, or else the first of all."""
    first = len(cells)
    for side in range(4):
        other = cells[state[_HERE], side]
        if other >= 0 and state[_MARKS + other] == _TARGET:
            first = min(first, other)
    return first if first < len(cells) else state[_FIRST]


def _nearest(cells: Array, state: Array, work: Array, found: Array) -> Any:
    found[0] = state[_FIRST]
    if found[0] == len(cells) or state[_HERE] < 0:
        return 1 if found[0] < len(cells) else 0
    stamp, head, tail, count = _start_search(state, work), 0, 1, 1
    work[0, found[0]] = stamp
    wants_vessel = state[_EXPOSED] > 0 and cells[found[0], _VESSEL] < 0 and found.size > 1
    while head < tail and (count < found.size or wants_vessel):
        cell, head = work[1, head], head + 1
        for side in range(4):
            other = cells[cell, side]
            if other >= 0 and work[0, other] != stamp:
                work[0, other] = stamp
                is_vessel = cells[other, _VESSEL] >= 0
                if state[_MARKS + other] == _CUT:
                    work[1, tail], tail = other, tail + 1
                elif state[_MARKS + other] == _TARGET and (count < found.size or (wants_vessel and is_vessel)):
                    count = min(count + 1, found.size)
                    found[count - 1] = other
                    wants_vessel &= not is_vessel
    return count
