"""Transforms as SimpleITK, ANTs and 3D Slicer read them: a matrix as ITK's text, and a displacement field as NIfTI."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header

from ..files import replacing
from ..grid import LPS_TO_RAS, Array, Grid

_MATRIX, _FIELD = ".tfm", ".nii.gz"


def transform_files(root: Path, case: str) -> list[Path]:
    """Both places in which a case's transform can be."""
    return [root / "transforms" / f"{case}{ending}" for ending in (_MATRIX, _FIELD)]


@dataclass(frozen=True)
class TransformFile:
    """Where a case's transform belongs, and the bytes that belong there, before any compression."""

    path: Path
    content: bytes

    @staticmethod
    def of_matrix(root: Path, case: str, matrix: Array) -> "TransformFile":
        """A 4×4 matrix in LPS millimetres, to the last bit."""
        numbers = " ".join(map(repr, [*matrix[:3, :3].ravel().tolist(), *matrix[:3, 3].tolist()]))
        text = (
            "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
            f"Parameters: {numbers}\nFixedParameters: 0 0 0\n"
        )
        return TransformFile(transform_files(root, case)[0], text.encode())

    @staticmethod
    def of_field(root: Path, case: str, field: Array, grid: Grid) -> "TransformFile":
        """L, P and S millimetres of the shape (3, z, y, x). With the intent "vector", ITK takes them as they are."""
        header, ras = Nifti1Header(endianness="<"), LPS_TO_RAS @ grid.matrix[:, [2, 1, 0, 3]]
        header.set_data_shape((*grid.shape[::-1], 1, 3))
        header.set_data_dtype(np.float32)
        header.set_intent("vector")
        header.set_xyzt_units("mm")
        header.set_sform(ras, "scanner")
        header.set_qform(ras, "scanner")
        header["vox_offset"] = header.single_vox_offset
        return TransformFile(
            transform_files(root, case)[1], header.binaryblock + bytes(4) + field.astype("<f4").tobytes()
        )

    def is_in(self, path: Path) -> bool:
        try:
            with (igzip.open if self.path.name.endswith(_FIELD) else open)(path, "rb") as file:
                return file.read(len(self.content) + 1) == self.content
        except (OSError, EOFError, isal_zlib.error):  # pyright: ignore[reportGeneralTypeIssues]
            return False

    def write(self) -> None:
        """A file that already holds the transform is left alone."""
        if not self.is_in(self.path):
            self.path.parent.mkdir(exist_ok=True)
            is_field = self.path.name.endswith(_FIELD)
            with replacing(self.path) as temporary:
                temporary.write_bytes(igzip.compress(self.content, 1, mtime=0) if is_field else self.content)
