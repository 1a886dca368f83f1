"""One training case in nnU-Net's preprocessed format."""

import pickle
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels import measure_labels
from ...storage.grid import Array
from ...storage.zarr.store import MAIN_LAYER
from ..prepare.anchors import sample_classes
from ..restore import IGNORE
from .nnunet_plans import DATA_FOLDER
from .writer import Files, Writer

_LOCATIONS = 10_000
_BLOCK, _CHUNK = (1, 16, 32, 32), (1, 64, 128, 128)


def training_files(name: str) -> Files:
    others = (f"{DATA_FOLDER}/{name}{ending}" for ending in (".b2nd", "_seg.b2nd", ".pkl"))
    return {f"gt_segmentations/{name}.nii.gz": MAIN_LAYER, **dict.fromkeys(others)}


def write_training_case(writer: Writer, classes: Mapping[int, str], table: Array) -> Array:
    """Write the arrays and properties, with labels looked up in `table`. Returns foreground values, by channel."""
    name, grid = writer.case.name, writer.case.store.grid()
    channels = [writer.array(None, n) for n in range(len(writer.case.channels))]
    image, labels = np.stack(channels) if channels[1:] else channels[0][None], table[writer.array(MAIN_LAYER)]
    stem, found = f"{DATA_FOLDER}/{name}", sample_classes(labels, measure_labels(labels), _LOCATIONS)
    _write_b2nd(writer.path(f"{stem}.b2nd"), image)
    _write_b2nd(writer.path(f"{stem}_seg.b2nd"), labels[None].astype(np.int8 if len(classes) < 128 else np.int16))
    direction = tuple((grid.steps / grid.spacing)[:, ::-1].ravel().tolist())
    spacing, origin = grid.spacing.tolist(), tuple(grid.origin.tolist())
    places: dict[Any, Array | None] = {n: found.get(n) for n in range(1, len(classes) + 1)}
    if IGNORE in classes.values():  # patches are then drawn only around annotated voxels
        annotated = (labels != len(classes)).view(np.uint8)
        del places[len(classes)]
        places[-1, 0, *places] = sample_classes(annotated, measure_labels(annotated), _LOCATIONS).get(1)
    locations = {key: [] if at is None else np.pad(at, ((0, 0), (1, 0))) for key, at in places.items()}
    properties = {
        "sitk_stuff": {"spacing": tuple(spacing[::-1]), "origin": origin, "direction": direction},
        "spacing": spacing,
        "shape_before_cropping": grid.shape,
        "bbox_used_for_cropping": [[0, n] for n in grid.shape],
        "shape_after_cropping_and_before_resampling": grid.shape,
        "class_locations": locations,
    }
    writer.path(f"{stem}.pkl").write_bytes(pickle.dumps(properties))
    return np.hstack([image[:, *at[:100].T] for at in found.values()] or [image[:, 0, 0, :1]])


def _write_b2nd(path: Path, array: Array) -> None:
    blosc2: Any = import_module("blosc2")
    blocks, chunks = (tuple(map(min, limit, array.shape)) for limit in (_BLOCK, _CHUNK))
    settings = {"codec": blosc2.Codec.LZ4, "clevel": 5, "nthreads": 1}
    blosc2.asarray(array, urlpath=str(path), mode="w", chunks=chunks, blocks=blocks, cparams=settings)
