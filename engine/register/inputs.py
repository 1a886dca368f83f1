"""Load both scans of a pair, and refuse any that is too thin or blank to be aligned."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from ...kernels.backend.device import Device
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.body import BODY_HU
from ...storage.cases import Scan
from ...storage.discovery.pairs import ROLES, in_role
from ...storage.discovery.prepared import StoredScan
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.volume import Volume
from ..prepare.intensity import Knots
from ..quality.reading import read_scan
from ..volumes.masks import gather
from ..volumes.sample import extremes
from .pairing import notes_in_role
from .pyramids import Pair, value_range
from .rigid.optimiser import Climb
from .rigid.outlines import OUTLINE_WINDOW_HU, align_outlines

_FEWEST_VOXELS = 8
_NARROWEST_WINDOW_HU = 100
_OTHER_SCAN = "Check that this is the scan you meant, and export it again."


@dataclass
class Scans:
    """A fixed and a moving scan, in HU and in memory or spilled, with what is computed from both."""

    subjects: tuple[str, str]
    fixed: Volume
    moving: Volume
    device: Device

    @property
    def subject(self) -> str:
        return f"{self.subjects[1]} onto {self.subjects[0]}"

    @cached_property
    def pair(self) -> Pair:
        """The pyramids for matching by detail."""
        pair = Pair.of(self.fixed, self.moving, self.device)
        if pair.window[1] - pair.window[0] < _NARROWEST_WINDOW_HU:
            ranges = " and ".join("{:.0f} to {:.0f}".format(*value_range(s.array)) for s in (self.moving, self.fixed))
            cause = f"their values have too little in common ({ranges} HU)"
            raise CaseError(self.subject, cause, "Register the original scans, or prepare both with one --intensity.")
        return self._with_bodies(pair)

    @cached_property
    def outlines(self) -> Pair:
        """The pyramids for matching by outline."""
        return self._with_bodies(self.pair.narrowed(OUTLINE_WINDOW_HU))

    @cached_property
    def outline_fit(self) -> Climb:
        """The best pose by outline. The verifier compares the fits of mirrored scans with it."""
        return align_outlines(self.outlines)

    def _with_bodies(self, pair: Pair) -> Pair:
        for role, subject, scan in zip(ROLES, self.subjects, (pair.fixed, pair.moving), strict=True):
            if not scan.ml:
                raise CaseError(f"{role} {subject}", "it shows no body", _OTHER_SCAN)
        return pair


@dataclass
class Inputs(Scans):
    """One case of `register`."""

    layers: dict[str, Array]
    """Label maps on the moving scan's grid."""
    classes: Mapping[int, str]
    intensity: tuple[str, Knots | None]
    """The map that the moving scan was stored with, if it is a prepared case. `moving` itself is in HU."""
    notes: list[str]

    @staticmethod
    def load(
        scans: tuple[Scan, Scan],
        classes: Mapping[int, str],
        structures: Mapping[str, int],
        device: Device,
        digests: Digests,
        threads: int,
    ) -> "Inputs":
        """While `spilling`, `threads` must be 1."""
        notes = [
            note for role, scan in zip(ROLES, scans, strict=True) for note in notes_in_role(role, scan.header()[1])
        ]
        with ThreadPoolExecutor(2) as pool:
            each = pool.map if threads > 1 else map
            read = each(lambda role, scan: _read(role, scan, digests, -(-threads // 2)), ROLES, scans)
        (fixed, on_fixed), (moving, on_moving) = read
        notes += [*on_fixed, *on_moving]
        with _blaming("moving"):
            masks = (volume for mask in scans[1].masks for volume in mask.read(moving.grid, digests))
            layers = gather(masks, moving.grid, structures, notes)
        stored = scans[1].store.attributes if isinstance(scans[1], StoredScan) else {"intensity": "hu", "knots": None}
        intensity = stored["intensity"], stored["knots"]
        return Inputs((scans[0].subject, scans[1].subject), fixed, moving, device, layers, classes, intensity, notes)


@contextmanager
def _blaming(role: str) -> Iterator[None]:
    """Name the role, "fixed" or "moving", in any CaseError from the block."""
    try:
        yield
    except CaseError as error:
        raise in_role(role, error) from None


def _read(role: str, scan: Scan, digests: Digests, threads: int) -> tuple[Volume, list[str]]:
    """A scan, and the notes on its voxels."""
    with _blaming(role):
        if min((grid := scan.header()[0]).shape) < _FEWEST_VOXELS:
            cause = f"it is too thin to fix a rotation ({grid.describe()}; each axis needs {_FEWEST_VOXELS} voxels)"
            raise CaseError(scan.subject, cause, "Supply the whole volume.")
        if not isinstance(scan, StoredScan):
            checked = read_scan(scan, digests, threads)
            return checked.volume, list(notes_in_role(role, checked.notes))
        volume = scan.read(digests, threads)  # checked when it was prepared, and perhaps windowed since
        if _blankness(*value_range(volume.array)) and (how := _blankness(*extremes(volume.array))):
            raise CaseError(scan.subject, f"it is blank: {how}", _OTHER_SCAN)
    return volume, []


def _blankness(low: float, high: float) -> str | None:
    """Why a scan with this range of HU is blank, or None if it is not."""
    if low == high:
        return f"every voxel is {low:g}"
    return f"no voxel is above {BODY_HU} HU" if high <= BODY_HU else None
