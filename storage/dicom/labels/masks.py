"""A DICOM SEG or RTSTRUCT as the masks of one scan."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np

from ...cases import MaskVolume
from ...errors import CaseError, Doubt
from ...files import Digests
from ...grid import Grid
from ...volume import Volume
from ...zarr.spill import allocate
from ..privacy import name_file
from ..series import blaming, read_file
from .planes import Drawing

_REDRAW = "Check that the labels belong to this series, and export them again on its grid."


@dataclass(frozen=True)
class Labels:
    """The regions of one file that belong to one scan."""

    path: str
    signature: int
    modality: str
    structures: tuple[str, ...]
    """In the file's order."""
    regions: tuple[tuple[int, bool], ...]
    """For each structure: its segment number or its place among the contour sets; and whether it was drawn on this
    scan. If not, it may have been drawn on a coarser one."""
    slices: tuple[tuple[int, int], ...]
    """The key of each instance that the regions refer to, and its slice."""
    others: tuple["Labels", ...] = ()
    """The scan's other label files."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (Path(self.path),)

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        """A structure that does not fit the scan is left empty, with a doubt. If no file fits, the scan is refused."""
        with self._placed(image, digests) as drawings:
            misfit = _misfit(drawings)
            if misfit and not any(other._fits(image) for other in self.others):
                raise CaseError(f"{self.modality}, {name_file(self.path)}", misfit, _REDRAW)
            for name, drawing in zip(self.structures, drawings, strict=True):
                subject = f"{self.modality} {name}"
                if cause := drawing.misfit or misfit:
                    empty = Volume(allocate(image.shape, np.uint8), image)
                    yield MaskVolume(subject, name, empty, (Doubt(f"{subject} was left empty: {cause}"),))
                    continue
                cut = f"{self.modality}: {drawing.beyond} planes of {name} lie beyond the scan and were left out"
                notes = [*[cut] * bool(drawing.beyond), *(f"{subject}: {doubt}" for doubt in drawing.doubts)]
                yield MaskVolume(subject, name, drawing.draw(), tuple(map(Doubt, notes)))

    def _fits(self, image: Grid) -> bool:
        with suppress(CaseError), self._placed(image, {}) as drawings:
            return not _misfit(drawings)
        return False

    @contextmanager
    def _placed(self, image: Grid, digests: Digests) -> Iterator[list[Drawing]]:
        from ..headers.tags import quietly, read_tags
        from .rtstruct import StructureSet
        from .seg import Segmentation

        with blaming(self.path, self.modality), quietly():
            data = read_file(self.path, 0, self.signature, self.modality, digests)
            (tags, extent), slices = read_tags(BytesIO(data)), dict(self.slices)
            if self.modality == "SEG":
                reader = Segmentation(tags, data, extent, image, slices)
            else:
                reader = StructureSet(tags, [key for key, _ in self.regions], image, slices)
            yield [reader.drawing(key, is_own) for key, is_own in self.regions]


def _misfit(drawings: list[Drawing]) -> str:
    """If most structures miss the scan, the whole file is misplaced, and those that happen to hit it are wrong too."""
    causes = [d.misfit or "it lies beyond the scan" * (2 * d.beyond > d.planes) for d in drawings if d.planes]
    astray = [cause for cause in causes if cause]
    return (
        f"most structures of its file do not fit the scan (of one, {astray[0]})"
        if 2 * len(astray) > len(causes)
        else ""
    )
