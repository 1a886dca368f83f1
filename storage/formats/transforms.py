"""ITK's text format for transforms, which SimpleITK, ANTs and 3D Slicer read."""

from pathlib import Path

from ..files import replacing
from ..grid import Array


def transform_file(root: Path, case: str) -> Path:
    return root / "transforms" / f"{case}.tfm"


def holds_transform(path: Path, pose: Array) -> bool:
    return path.is_file() and path.read_bytes() == _text(pose)


def write_transform(path: Path, pose: Array) -> None:
    """A 4×4 matrix in LPS millimetres, to the last bit. A file that already holds it is left alone."""
    if not holds_transform(path, pose):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(_text(pose))


def _text(pose: Array) -> bytes:
    numbers = " ".join(map(repr, [*pose[:3, :3].ravel().tolist(), *pose[:3, 3].tolist()]))
    return (
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {numbers}\nFixedParameters: 0 0 0\n"
    ).encode()
