"""One case as an OME-Zarr 0.5 image with its labels and records."""

import colorsys
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import Digests, digest, read_json, write_json
from ..grid import Grid
from ..volume import Volume
from .shards import Layout, declare_array, read_array, write_shards

FORMAT_VERSION = 1
MAIN_LAYER = "segmentation"
"""The label map that holds every class."""
NO_IMAGE = "none"
"""The intensity of a case that came without a scan. Its image is blank, and only carries the grid."""
ATTACHMENTS = "review"
"""The folder of a case's pictures, meshes and other plain files."""


def derived_layer(kind: str, value: int) -> str:
    """The "distance" map or the "instances" of a class."""
    return f"derived/{kind}_{value}"


def check_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, from a newer ctprep. Upgrade ctprep to open it.")


@dataclass(frozen=True)
class Store:
    path: Path

    def array_path(self, layer: str | None = None) -> Path:
        """The image's array, a label layer's, or a `derived_layer`'s."""
        return (self.path if layer is None else self.path / ("" if "/" in layer else "labels") / layer) / "0"

    @property
    def attributes(self) -> dict[str, Any]:
        ours = _attributes(self.path)["ctprep"]
        check_format(ours["format_version"], self.path)
        return ours

    @property
    def has_image(self) -> bool:
        return self.attributes.get("intensity") != NO_IMAGE

    @property
    def layers(self) -> list[str]:
        return _attributes(self.path / "labels")["ome"]["labels"] if (self.path / "labels").exists() else []

    @property
    def derived(self) -> list[str]:
        return sorted(f"derived/{path.name}" for path in self.path.glob("derived/*_*"))

    @property
    def records(self) -> dict[str, Any]:
        return _attributes(self.path / "records")

    @property
    def files(self) -> list[Path]:
        """Everything but the records, which describe these files."""
        found = (file for file in self.path.rglob("*") if file.is_file())
        return sorted(file for file in found if file.parent != self.path / "records")

    def grid(self, layer: str | None = None) -> Grid:
        """From the float64 affine. The OME scale and translation are derived from it."""
        affine = tuple(map(tuple, self.attributes["affine"]))
        depth, height, width = Layout.read(self.array_path(layer)).shape
        return Grid((depth, height, width), affine)

    def ome_transforms(self, layer: str | None = None) -> tuple[list[float], list[float]]:
        """The scale and translation that OME-Zarr viewers use."""
        (dataset,) = _attributes(self.array_path(layer).parent)["ome"]["multiscales"][0]["datasets"]
        scale, translation = dataset["coordinateTransformations"]
        return scale["scale"], translation["translation"]

    def classes(self, layer: str) -> dict[int, str]:
        properties = _attributes(self.array_path(layer).parent)["ome"]["image-label"].get("properties", [])
        return {entry["label-value"]: entry["name"] for entry in properties}

    def layer_of(self, value: int) -> str | None:
        """The layer that holds a class whole."""
        return next((layer for layer in reversed(self.layers) if value in self.classes(layer)), None)

    def read(self, layer: str | None = None) -> Volume:
        return Volume(read_array(self.array_path(layer), {}), self.grid(layer))

    def declare_image(self, grid: Grid, dtype: Any, details: Mapping[str, Any]) -> Layout:
        """Write an array's metadata. Its shards follow, in any order and from any process."""
        ours = {"format_version": FORMAT_VERSION, "space": "LPS", "affine": grid.affine, **details}
        _write_group(self.path, {"ome": _multiscales("image", grid), "ctprep": ours})
        return declare_array(self.array_path(), grid.shape, dtype)

    def declare_layer(self, layer: str, grid: Grid, dtype: Any, classes: Mapping[int, str]) -> Layout:
        description: dict[str, Any] = {"source": {"image": "../../"}}
        if classes:
            description["colors"] = [{"label-value": value, "rgba": colour(value)} for value in classes]
            description["properties"] = [{"label-value": value, "name": name} for value, name in classes.items()]
        _write_group(
            self.path / "labels", {"ome": {"version": "0.5", "labels": list(dict.fromkeys([*self.layers, layer]))}}
        )
        _write_group(self.array_path(layer).parent, {"ome": {**_multiscales(layer, grid), "image-label": description}})
        return declare_array(self.array_path(layer), grid.shape, dtype)

    def declare_derived(self, layer: str, grid: Grid, dtype: Any) -> Layout:
        group = self.array_path(layer).parent
        _write_group(group.parent, {})
        _write_group(group, {"ome": _multiscales(group.name, grid)})
        return declare_array(self.array_path(layer), grid.shape, dtype)

    def write_image(self, image: Volume, details: Mapping[str, Any], digests: Digests, threads: int) -> None:
        layout = self.declare_image(image.grid, image.array.dtype, details)
        digests |= write_shards(self.array_path(), layout, image.array, threads)

    def write_layer(
        self, layer: str, labels: Volume, classes: Mapping[int, str], digests: Digests, threads: int
    ) -> None:
        layout = self.declare_layer(layer, labels.grid, labels.array.dtype, classes)
        digests |= write_shards(self.array_path(layer), layout, labels.array, threads)

    @property
    def attachments(self) -> list[str]:
        folder = self.path / ATTACHMENTS
        return sorted({*os.listdir(folder)} - {"zarr.json"}) if folder.exists() else []

    def attachment(self, name: str) -> Path:
        return self.path / ATTACHMENTS / name

    def attach(self, name: str, content: bytes, digests: Digests) -> None:
        """Add a plain file. Zarr readers warn of strangers in a group, so its folder is declared as an array."""
        path = self.attachment(name)
        if not path.parent.exists():
            declare_array(path.parent, (1, 1, 1), "uint8")
        path.write_bytes(content)
        digests[path] = digest(content)

    def write_records(self, records: Mapping[str, Any]) -> None:
        _write_group(self.path / "records", records)


def _attributes(group: Path) -> dict[str, Any]:
    return read_json(group / "zarr.json")["attributes"]


def _write_group(group: Path, attributes: Mapping[str, Any]) -> None:
    write_json(group / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _multiscales(name: str, grid: Grid) -> dict[str, Any]:
    transforms = [
        {"type": "scale", "scale": grid.spacing.tolist()},
        {"type": "translation", "translation": grid.origin[::-1].tolist()},
    ]
    axes = [{"name": axis, "type": "space", "unit": "millimeter"} for axis in "zyx"]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    return {"version": "0.5", "multiscales": [{"name": name, "axes": axes, "datasets": datasets}]}


def colour(value: int) -> list[int]:
    """Hues a golden angle apart, so that neighbouring values look different."""
    return [*(round(255 * part) for part in colorsys.hsv_to_rgb(value * 0.618034 % 1, 0.7, 1)), 255]
