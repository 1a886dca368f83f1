"""The plan for one pair. The transform is found here, so that execution and replay only apply it."""

import numpy as np

from ...storage.cases import Scan
from ...storage.grid import Grid
from ..hardware import PROCESS_BYTES
from ..prepare import plan as resampling
from ..prepare.recipe import Recipe
from .alignment import Alignment, alignment_bytes, find_alignment
from .inputs import Inputs
from .options import Options
from .pyramids import level_bytes


class Plan(Alignment):
    """Every decision about one pair. Execution and replay need only this and the input."""

    moved: resampling.Plan
    """The plan for resampling. Its source grid is the moving scan's, moved by `pose` into the fixed scan's space."""

    @property
    def moving_grid(self) -> Grid:
        """The moving scan's own grid."""
        return _under(np.array(self.pose), self.moved.source)

    @property
    def applied(self) -> resampling.Plan:
        """`moved`, with a source grid that follows the whole transform."""
        if self.freedom == "rigid":
            return self.moved
        return self.moved.model_copy(update={"source": self.transform.place(self.moving_grid)})


def peak_bytes(scans: tuple[Scan, Scan], options: Options) -> tuple[int, int]:
    """A worker's memory with both scans in memory, and with them spilled.

    In memory, the worst scans are float32, with 16-bit labels that are being turned or a spline's coefficients.
    Aligning does not overlap with reading or resampling, which take what they do in `prepare`.
    """
    fixed, moving = (scan.header()[0] for scan in scans)
    slabs = min(resampling.peak_bytes(scans[1], resampling.uncropped(fixed, options.spacing))) - PROCESS_BYTES
    slabs += scans[0].traits.held_bytes * fixed.voxels

    def working(is_spilled: bool) -> int:
        levels = sum(level_bytes(grid, is_spilled)[0] for grid in (fixed, moving))
        return PROCESS_BYTES + max(levels + slabs, alignment_bytes(fixed, moving, options.transform, is_spilled))

    return working(False) + 4 * fixed.voxels + (10 if options.interpolation == "cubic" else 8) * moving.voxels, working(
        True
    )


def resolve(inputs: Inputs, options: Options, structures: dict[str, int]) -> Plan:
    alignment = find_alignment(inputs, options.transform, options.metric, options.patients == "different")
    recipe = Recipe(
        spacing=options.spacing,
        intensity=inputs.intensity[0],
        knots=inputs.intensity[1],
        calibration=None,
        interpolation=options.interpolation,
        crop=True,
        classes={**inputs.classes, **{value: name for name, value in structures.items()}},
        structures=structures,
    )
    moved = resampling.Plan(
        recipe=recipe,
        source=_under(np.linalg.inv(alignment.pose), inputs.moving.grid),
        target=resampling.uncropped(inputs.fixed.grid, options.spacing),
        resampled=True,
        whole=False,
    )
    return Plan(**dict(alignment), moved=moved)


def _under(matrix: np.ndarray, grid: Grid) -> Grid:
    placed = matrix @ grid.matrix
    return Grid.of(grid.shape, placed[:3, :3], placed[:3, 3], grid.slices)
