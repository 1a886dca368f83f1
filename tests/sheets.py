"""Generated sheets of cells, and the rules of the cutting simulator in plain Python."""

import numpy as np
from scipy import ndimage

SIDES = ((-1, 0), (0, -1), (0, 1), (1, 0))
AROUND = (*SIDES, (-1, -1), (-1, 1), (1, -1), (1, 1))


def scene(seed):
    """A lumpy outline that spans 20 to 30 by 24 to 40 cells, with 4 to 8 separate inner vessels of 1 to 4 cells."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(20, 31), rng.integers(24, 41)
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    waves = sum(rng.uniform(0, 0.06) * np.cos(k * np.arctan2(y, x) + rng.uniform(0, 7)) for k in range(2, 6))
    pieces = ndimage.label((abs(x) ** 3 + abs(y) ** 3) ** (1 / 3) < 1.05 + waves)[0]
    tissue, vessel = pieces == pieces[shape[0] // 2, shape[1] // 2], np.zeros(shape, bool)
    for _ in range(rng.integers(4, 9)):
        free = ndimage.binary_erosion(tissue & ~vessel, np.ones((5, 5)))
        cells = [tuple(rng.choice(np.argwhere(free)))]
        for _ in range(rng.integers(0, 4)):
            beside = sorted({cell for own in cells for cell in near(own, SIDES) if free[cell]} - set(cells))
            cells += [beside[rng.integers(len(beside))]] if beside else []
        vessel[tuple(np.transpose(cells))] = True
    return tissue, vessel


def ragged(seed):
    """Islands, holes, and vessels that are large, on the rim or around tissue."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 24, 2)
    tissue = rng.random(shape) < rng.uniform(0.5, 1.2)
    tissue[0, 0] = True
    return tissue, tissue & (rng.random(shape) < rng.uniform(0, 0.4))


def near(cell, offsets):
    return [(cell[0] + down, cell[1] + right) for down, right in offsets]


class Reference:
    def __init__(self, tissue, vessel):
        top = np.argwhere(tissue)[0, 0]
        self.cells = sorted(
            map(tuple, np.argwhere(tissue).tolist()), key=lambda c: (c[0], c[1] * (-1) ** int(c[0] - top))
        )
        labels = ndimage.label(vessel, np.ones((3, 3)))[0]
        self.vessel = {
            c: frozenset(map(tuple, np.argwhere(labels == labels[c]).tolist())) for c in self.cells if vessel[c]
        }
        self.plain = set(self.cells) - set(self.vessel)
        self.rings = {v: {n for c in v for n in near(c, AROUND)} & self.plain for v in self.vessel.values()}
        self.done, self.reached, self.exposed, self.here, self.seconds, self.blood = set(), set(), set(), None, 0.0, 0.0

    def targets(self):
        """In serpentine order. If there is none, a vessel is released or an island begun."""
        reached = [c for c in self.cells if c in self.reached and c not in self.done]
        if found := [c for c in reached if c in self.plain or c in self.exposed]:
            return found
        if reached:
            self.exposed |= self.vessel[reached[0]]
            return self.targets()
        everything = set(self.cells)
        rim = [c for c in self.cells if c not in self.done and not everything.issuperset(near(c, SIDES))]
        first = sorted(rim, key=lambda c: c in self.vessel)[:1]
        self.exposed |= self.vessel.get(first[0], set()) if first else set()
        return first

    def distance(self, target):
        if self.here is None:
            return 1
        front, seen, steps = {self.here}, {self.here}, 0
        while front:
            front, steps = {n for c in front for n in near(c, SIDES)} - seen, steps + 1
            if target in front:
                return steps
            seen |= front
            front &= self.done
        return abs(self.here[0] - target[0]) + abs(self.here[1] - target[1])

    def cut(self, target):
        cells = self.vessel.get(target, {target})
        for _ in range(self.distance(target) + (2 if 1 < len(cells) <= 4 else len(cells) - 1)):
            start = self.seconds % 1200
            self.blood += (
                min(1190, 14.875 * 16 * len(self.exposed)) * max(0, min(start + 4.17, 1200) - max(start, 900)) / 60
            )
            self.seconds += 4.17
        self.here, self.done, self.exposed = target, self.done | cells, self.exposed - cells
        self.reached.update(n for c in cells for n in near(c, SIDES))
        self.exposed.update(
            *(v for v, ring in self.rings.items() if target in ring and ring <= self.done and not v <= self.done)
        )
