"""The whole `prepare` command on inputs that nothing was tuned to, beside the SimpleITK script and the floor.

The floor is inflating the input and compressing and writing the output, shared among as many cores as there are cases.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from ctprep.jobs import open_cohort
from ctprep.storage.formats import nifti
from ctprep.storage.grid import Grid
from ctprep.storage.zarr import shards
from isal import igzip
from scipy.spatial.transform import Rotation

from . import data, scale
from .cohort import CTPREP
from .measure import CORES, command, row

CASES = 8


def variant(name, change):
    """Cases made from the chest scan, whose voxels and affine go through `change`."""
    folder = data.CACHE / f"variant-{name}"
    if not (folder / f"labelsTr/c{CASES - 1}.nii.gz").exists():
        image, labels = map(nib.load, data.case("chest"))
        *arrays, affine = change(np.asarray(image.dataobj), np.asarray(labels.dataobj), image.affine.copy())
        lps = np.diag([-1, -1, 1]) @ affine[:3]
        for role, array in zip(("imagesTr", "labelsTr"), arrays, strict=True):
            nifti.write_slabs(folder / role / "c0.nii.gz", Grid.of(array.T.shape, lps[:, 2::-1], lps[:, 3]), [array.T])
            for n in range(1, CASES):
                (folder / role / f"c{n}.nii.gz").hardlink_to(folder / role / "c0.nii.gz")
    return folder


def many_classes(image, labels, affine):
    x, y, z = np.ogrid[: image.shape[0], : image.shape[1], : image.shape[2]]
    return (
        image,
        np.where(image > -50, (x // 45 + 9 * (y // 45) + 40 * (z // 20)) % 117 + 1, 0).astype(np.uint8),
        affine,
    )


def oblique(image, labels, affine):
    affine[:3] = Rotation.from_euler("xyz", (14, -9, 21), degrees=True).as_matrix() @ affine[:3]
    return image, labels, affine


def sagittal(image, labels, affine):
    return image.transpose(2, 1, 0), labels.transpose(2, 1, 0), affine[:, [2, 1, 0, 3]]


def floats(dtype, image, labels, affine):
    return (image * 0.999).astype(dtype), labels.astype(dtype), affine


def floor(source, out):
    arrays = [case.store.read(layer).array for case in list(open_cohort(out))[:4] for layer in (None, "segmentation")]
    files, start = sorted(source.glob("imagesTr/*")), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        for file in (source / role / file.name for file in files[:4] for role in ("imagesTr", "labelsTr")):
            with igzip.open(file) as stream:
                while stream.read(1 << 20):
                    pass
        for n, array in enumerate(arrays):
            path = Path(scratch, str(n))
            shards.write_shards(path, shards.declare_array(path, array.shape, array.dtype), array)
        return (time.perf_counter() - start) * len(files) / len(files[:4]) / min(CORES, len(files))


def compare(title, source):
    script, floors = Path(__file__).with_name("simpleitk_cohort.py"), []
    ours = command(
        lambda out: [CTPREP, "prepare", source, out, *scale.JOB], 2, lambda o: floors.append(floor(source, o))
    )
    peer = command(lambda out: [sys.executable, script, source, out], 2)
    row(f"{title} (floor {min(floors):.2f} s)", ours, {"SimpleITK script": peer})


def run():
    compare("One tiny case", scale.small_cases(1))
    compare("One full-size case", data.cohort(1))
    compare("One of 512×512×1200", scale.tall(1200))
    changes = {"117 classes": many_classes, "oblique": oblique, "sagittal": sagittal}
    for name, change in (changes | {dtype: partial(floats, dtype) for dtype in ("float32", "float64")}).items():
        compare(f"{CASES} cases, {name}", variant(name, change))
    compare("100 cases", data.cohort(100))
