"""One case on disk: an OME-Zarr 0.5 image with its labels, records and review files.

docs/output.md describes the format. This module writes format 2, and reads formats 1 and 2.
"""

import colorsys
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import UsageError
from ..files import Digests, digest, read_json, write_json
from ..grid import Array, Box, Grid, placed, whole
from ..volume import Volume
from .shards import Layout, declare_array, read_array, write_shard, write_shards

FORMAT_VERSION = 2
MAIN_LAYER = "segmentation"
"""The label map that holds every class."""
ATTACHMENTS = "review"
"""The folder of a case's pictures, meshes and other plain files."""
_NO_IMAGE = "none"
"""The `intensity` of a case that came without a scan."""
_DISPLACEMENT = "transform/displacement"


def derived_layer(kind: str, value: int) -> str:
    """The layer name of a class's "distance" map or of its "instances"."""
    return f"derived/{kind}_{value}"


def check_format(version: int, path: Path) -> None:
    """Refuse results that a newer release wrote."""
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, from a newer ctprep. Upgrade ctprep to open it.")


Colours = Mapping[int, tuple[int, ...]]
"""The red, green and blue of each label value, in viewers and in the report."""


@dataclass(frozen=True)
class Channel:
    """One channel of an image, such as a contrast phase."""

    name: str
    intensity: str = "hu"
    """The name of its intensity map."""
    knots: Sequence[Sequence[float]] | None = None
    """Pairs of a source value and its stored value, interpolated linearly. None if values are stored as they came."""


@dataclass(frozen=True)
class Store:
    """Reads and writes one case's folder.

    A `layer` is the name of a label layer or of a `derived_layer`; None means the image. A `level` above 0 is a
    coarser copy for viewers. `declare_` methods write only metadata: the shards follow through `write_shard`, in any
    order and from any process. `write_` methods do both, and add the digest of each shard to `digests`.
    """

    path: Path

    def array_path(self, layer: str | None = None, level: int = 0) -> Path:
        return self._group(layer) / str(level)

    @property
    def attributes(self) -> dict[str, Any]:
        """The root group's `ctprep` attribute."""
        ours = _attributes(self.path)["ctprep"]
        check_format(ours["format_version"], self.path)
        return ours

    @property
    def has_image(self) -> bool:
        return self.attributes.get("intensity") != _NO_IMAGE

    @property
    def channels(self) -> list[Channel]:
        """The image's channels in order: none without an image, and one named "ct" if it has no channel axis."""
        ours = self.attributes
        if "channels" in ours:
            return [Channel(**channel) for channel in ours["channels"]]
        return [Channel("ct", ours["intensity"], ours["knots"])] if self.has_image else []

    @property
    def layers(self) -> list[str]:
        """The label layers, in the order in which they were declared."""
        return _attributes(self.path / "labels")["ome"]["labels"] if (self.path / "labels").exists() else []

    @property
    def derived(self) -> list[str]:
        return sorted(f"derived/{path.name}" for path in self.path.glob("derived/*_*"))

    @property
    def records(self) -> dict[str, Any]:
        """The chained records as they are stored, unchecked."""
        return _attributes(self.path / "records")

    @property
    def files(self) -> list[Path]:
        """Every file but the records, which hold the digest of these."""
        found = (file for file in self.path.rglob("*") if file.is_file())
        return sorted(file for file in found if file.parent != self.path / "records")

    def levels(self, layer: str | None = None) -> int:
        """The number of resolutions, the full one included."""
        return len(self._datasets(layer))

    def grid(self, layer: str | None = None, level: int = 0) -> Grid:
        """The shape and float64 affine of an array. Without an image, the case's grid is that of its labels."""
        ours = self.attributes
        if layer is None and ours.get("intensity") == _NO_IMAGE:
            layer = self.layers[0]
        grid = _grid(self.array_path(layer), ours)
        return _coarsened(grid, Layout.read(self.array_path(layer, level)).shape) if level else grid

    def ome_transforms(self, layer: str | None = None, level: int = 0) -> tuple[list[float], list[float]]:
        """The scale and translation along z, y and x that OME-Zarr viewers use. They are derived from the affine."""
        scale, translation = self._datasets(layer)[level]["coordinateTransformations"]
        return scale["scale"][-3:], translation["translation"][-3:]

    def classes(self, layer: str) -> dict[int, str]:
        """The name of each value of a label layer. Empty for a layer that holds one structure or numbered pieces."""
        properties = _attributes(self._group(layer))["ome"]["image-label"].get("properties", [])
        return {entry["label-value"]: entry["name"] for entry in properties}

    def colours(self, layer: str) -> Colours:
        described = _attributes(self._group(layer))["ome"]["image-label"]["colors"]
        return {entry["label-value"]: tuple(entry["rgba"][:3]) for entry in described}

    def layer_of(self, value: int) -> str | None:
        """The layer that holds all of a class, including voxels that another class covers in the main layer."""
        return next((layer for layer in reversed(self.layers) if value in self.classes(layer)), None)

    def read(self, layer: str | None = None, level: int = 0, channel: int = 0) -> Volume:
        return Volume(read_array(self.array_path(layer, level), {}, channel), self.grid(layer, level))

    def declare_image(self, grid: Grid, dtype: DTypeLike, details: Mapping[str, object]) -> Layout:
        """Start a case with a one-channel image. `details` has its "intensity" and "knots"."""
        _write_group(self.path, {"ome": _multiscales("image", grid), "ctprep": _root(grid, details)})
        return declare_array(self.array_path(), grid.shape, dtype)

    def declare_channels(self, grid: Grid, dtype: DTypeLike, channels: Sequence[Channel]) -> list[Layout]:
        """Start a case whose image has the axes c, z, y, x. Returns the layout of each channel."""
        details = {"intensity": channels[0].intensity, "knots": channels[0].knots}
        ours = _root(grid, details | {"channels": list(map(asdict, channels))})
        _write_group(self.path, {"ome": _multiscales("image", grid, has_channels=True), "ctprep": ours})
        first = declare_array(self.array_path(), grid.shape, dtype, len(channels))
        return [replace(first, channel=n) for n in range(len(channels))]

    def declare_no_image(self, grid: Grid) -> None:
        """Start a case that has only labels. At least one layer must follow."""
        _write_group(self.path, {"ctprep": _root(grid, {"intensity": _NO_IMAGE, "knots": None})})

    def declare_layer(
        self, layer: str, grid: Grid, dtype: DTypeLike, classes: Mapping[int, str], colours: Colours | None = None
    ) -> Layout:
        description: dict[str, object] = {"source": {"image": "../../"}}
        rgb = {value: colour(value)[:3] for value in classes or [1]} | dict(colours or {})
        description["colors"] = [{"label-value": value, "rgba": [*own, 255]} for value, own in rgb.items()]
        if classes:
            description["properties"] = [{"label-value": value, "name": name} for value, name in classes.items()]
        layers = list(dict.fromkeys([*self.layers, layer]))
        _write_group(self.path / "labels", {"ome": {"version": "0.5", "labels": layers}})
        _write_group(self._group(layer), {"ome": {**_multiscales(layer, grid), "image-label": description}})
        self._show_labels_as_image()
        return declare_array(self.array_path(layer), grid.shape, dtype)

    def declare_derived(self, layer: str, grid: Grid, dtype: DTypeLike) -> Layout:
        group = self._group(layer)
        _write_group(group.parent, {})
        _write_group(group, {"ome": _multiscales(group.name, grid)})
        return declare_array(self.array_path(layer), grid.shape, dtype)

    def write_layer(
        self,
        layer: str,
        grid: Grid,
        labels: Array,
        classes: Mapping[int, str],
        digests: Digests,
        threads: int = 1,
        box: Box | None = None,
        colours: Colours | None = None,
    ) -> None:
        """Write a label layer. With a `box`, `labels` fills only that part of the grid, and the rest is 0."""
        layout, box = self.declare_layer(layer, grid, labels.dtype, classes, colours), box or whole(grid.shape)
        for slab in layout.slabs:
            digests |= write_shard(self.array_path(layer), layout, slab, placed(labels, box, slab), threads)

    def write_level(self, layer: str | None, array: Array, digests: Digests, threads: int = 1) -> None:
        """Add the next coarser level: the same field of view in fewer voxels, with the same axes and type.

        OME-Zarr requires every label layer to have as many levels as the image.
        """
        level, group = self.levels(layer), _attributes(self._group(layer))
        finer = Layout.read(self.array_path(layer, level - 1))
        is_alike = (array.dtype, array.shape[:-3]) == (finer.dtype, (finer.channels,) if finer.channels else ())
        if not is_alike or np.greater(array.shape[-3:], finer.shape).any():
            raise ValueError(f"{array.dtype} voxels of shape {array.shape} are not a coarser level of {finer.shape}")
        grid = _coarsened(self.grid(layer), array.shape[-3:])
        group["ome"]["multiscales"][0]["datasets"].append(_dataset(level, grid, array.ndim == 4))
        _write_group(self._group(layer), group)
        self._show_labels_as_image()
        _write_array(self.array_path(layer, level), array, digests, threads)

    def write_displacement(self, field: Array, grid: Grid, digests: Digests, threads: int = 1) -> None:
        """Store a displacement field of shape (3, z, y, x), on a grid of its own in the case's space.

        Its components are the L, P and S millimetres from each point of the case to that point in the moving scan.
        """
        if field.shape != (3, *grid.shape):
            raise ValueError(f"a displacement field on this grid has the shape {(3, *grid.shape)}, not {field.shape}")
        group, ours = self._group(_DISPLACEMENT), {"space": "LPS", "affine": grid.affine}
        _write_group(group.parent, {})
        _write_group(group, {"ome": _multiscales(group.name, grid, has_channels=True), "ctprep": ours})
        _write_array(self.array_path(_DISPLACEMENT), field.astype(np.float32, copy=False), digests, threads)

    def read_displacement(self, digests: Digests | None = None) -> tuple[Array, Grid] | None:
        """The field and grid that `write_displacement` stored, or None if the case has none."""
        if not (path := self.array_path(_DISPLACEMENT)).exists():
            return None
        field = np.stack([read_array(path, {} if digests is None else digests, component) for component in range(3)])
        return field, _grid(path, _attributes(path.parent)["ctprep"])

    @property
    def attachments(self) -> list[str]:
        """The names of the case's plain files."""
        folder = self.path / ATTACHMENTS
        return sorted({*os.listdir(folder)} - {"zarr.json"}) if folder.exists() else []

    def attachment(self, name: str) -> Path:
        return self.path / ATTACHMENTS / name

    def attach(self, name: str, content: bytes, digests: Digests) -> None:
        """Add a plain file, such as a picture or a mesh.

        Their folder is a Zarr group that names them in its consolidated metadata. A reader that cannot list a folder
        finds them there, and zarr-python, which warns of any file in a group that is not named, stays quiet.
        """
        path = self.attachment(name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        digests[path] = digest(content)
        files = {file: _group_metadata({"plain_file": True}) for file in self.attachments}
        listing = {"kind": "inline", "must_understand": False, "metadata": files}
        write_json(path.with_name("zarr.json"), _group_metadata({}) | {"consolidated_metadata": listing})

    def write_records(self, records: Mapping[str, object]) -> None:
        _write_group(self.path / "records", records)

    def _group(self, layer: str | None) -> Path:
        return self.path if layer is None else self.path / ("" if "/" in layer else "labels") / layer

    def _datasets(self, layer: str | None) -> list[dict[str, Any]]:
        return _attributes(self._group(layer))["ome"]["multiscales"][0]["datasets"]

    def _show_labels_as_image(self) -> None:
        """An OME-Zarr image must name an array. A case without a scan names those of its first label layer."""
        root = _attributes(self.path)
        if root["ctprep"].get("intensity") == _NO_IMAGE:
            ome = _attributes(self._group(first := self.layers[0]))["ome"]
            for dataset in ome["multiscales"][0]["datasets"]:
                dataset["path"] = f"labels/{first}/{dataset['path']}"
            _write_group(self.path, root | {"ome": {key: ome[key] for key in ("version", "multiscales")}})


def _attributes(group: Path) -> dict[str, Any]:
    """Raises ValueError if the file is not a Zarr group's metadata."""
    match read_json(group / "zarr.json"):
        case {"attributes": dict(attributes)}:
            return attributes
    raise ValueError(f"{group / 'zarr.json'} has no attributes")


def _group_metadata(attributes: Mapping[str, object]) -> dict[str, object]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _write_group(group: Path, attributes: Mapping[str, object]) -> None:
    write_json(group / "zarr.json", _group_metadata(attributes))


def _write_array(path: Path, array: Array, digests: Digests, threads: int) -> None:
    """Write a whole array with the axes z, y, x or c, z, y, x."""
    first = declare_array(path, array.shape[-3:], array.dtype, len(array) if array.ndim == 4 else None)
    for n, channel in enumerate(array.reshape(-1, *first.shape)):
        digests |= write_shards(path, replace(first, channel=n), channel, threads)


def _root(grid: Grid, details: Mapping[str, object]) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, "space": "LPS", "affine": grid.affine, **details}


def _grid(array: Path, attributes: Mapping[str, Any]) -> Grid:
    depth, height, width = Layout.read(array).shape
    return Grid((depth, height, width), tuple(map(tuple, attributes["affine"])))


def _coarsened(grid: Grid, shape: Sequence[int]) -> Grid:
    """The grid with the same outer faces as `grid`, divided into `shape` voxels."""
    factors = np.divide(grid.shape, shape)
    return Grid.of(shape, grid.steps * factors, grid.world((factors - 1) / 2)[0])


def _multiscales(name: str, grid: Grid, has_channels: bool = False) -> dict[str, object]:
    axes = [{"name": "c", "type": "channel"}] * has_channels
    axes += [{"name": axis, "type": "space", "unit": "millimeter"} for axis in "zyx"]
    multiscale = {"name": name, "axes": axes, "datasets": [_dataset(0, grid, has_channels)]}
    return {"version": "0.5", "multiscales": [multiscale]}


def _dataset(level: int, grid: Grid, has_channels: bool) -> dict[str, object]:
    transforms = [
        {"type": "scale", "scale": [1.0] * has_channels + grid.spacing.tolist()},
        {"type": "translation", "translation": [0.0] * has_channels + grid.origin[::-1].tolist()},
    ]
    return {"path": str(level), "coordinateTransformations": transforms}


def colour(value: int) -> list[int]:
    """The RGBA colour of a label value. Hues are a golden angle apart, so that neighbouring values look different."""
    return [*(round(255 * part) for part in colorsys.hsv_to_rgb(value * 0.618034 % 1, 0.7, 1)), 255]
