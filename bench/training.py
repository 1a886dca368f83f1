"""Random patches and NIfTI export, from one prepared cohort. Files are in the page cache for everyone."""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from ctprep import jobs, kernels
from monai import data as monai_data
from monai import transforms
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor, comp_blosc2_params
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from . import data
from .measure import CORES, call, row

CASES, PATCHES, BATCH, SIZE = 8, 48, 6, (96, 96, 96)
DEGREES, SCALE = 30, (0.7, 1.4)


def monai_patches(exported, cache):
    """Loading is cached; the crop is the cheapest that MONAI has, with no foreground sampling."""
    keys = ("image", "label")
    files = [{"image": path, "label": exported / "labels" / path.name} for path in sorted(exported.glob("images/*"))]
    load = transforms.LoadImaged(keys, ensure_channel_first=True, dtype=None)
    dataset = monai_data.PersistentDataset(
        files, transforms.Compose([load, transforms.RandSpatialCropd(keys, SIZE)]), cache
    )
    return lambda n: dataset[n % CASES]


def monai_turned(cohort):
    """One sampling of a patch from a case that is already in memory as float32, with the cheapest modes."""
    keys, cases = ("image", "label"), list(jobs.CaseDataset(cohort))
    cases = [{key: case[key].float() for key in keys} for case in cases]
    ranges = {"rotate_range": [np.radians(DEGREES)] * 3, "scale_range": [tuple(np.subtract(SCALE, 1))] * 3}
    turn = transforms.RandAffined(
        keys, SIZE, 1, **ranges, mode=("bilinear", "nearest"), padding_mode="zeros", cache_grid=True
    )
    return lambda n: turn(cases[n % CASES])


def batched(dataset):
    batches = chain.from_iterable(repeat(torch.utils.data.DataLoader(dataset, BATCH)))
    return lambda n: n % BATCH or next(batches)


def nnunet_patches(cohort, folder):
    """Saved by nnU-Net with its own chunks for this patch size. Gives its loader, unaugmented, and bare slicing."""
    folder.mkdir()
    for case in cohort:
        image, labels = case.image[:][None], case.labels[:][None].astype(np.int8)
        (blocks, chunks), (blocks_seg, chunks_seg) = (
            comp_blosc2_params(a.shape, SIZE, a.itemsize) for a in (image, labels)
        )
        properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(labels, list(case.classes))}
        stem = str(folder / case.name)
        nnUNetDatasetBlosc2.save_case(image, labels, properties, stem, chunks, blocks, chunks_seg, blocks_seg)
    dataset, rng = nnUNetDatasetBlosc2(str(folder)), np.random.default_rng(0)

    def patch(n):
        image, labels, _, _ = dataset.load_case(cohort[n % CASES].name)
        box = (slice(None), *(slice(at, at + 96) for at in rng.integers(np.subtract(image.shape[1:], 95)).tolist()))
        return torch.from_numpy(image[box]), torch.from_numpy(labels[box])

    labels = LabelManager({"background": 0} | {str(n): n for n in range(1, 8)}, None)
    loader = nnUNetDataLoader(dataset, BATCH, SIZE, SIZE, labels, 1 / 3)
    return lambda n: n % BATCH or next(loader), patch


def nibabel_export(cohort, folder):
    def one(case):
        for name, array in (("image", case.image), ("labels", case.labels)):
            nib.save(nib.Nifti1Image(array[:].T, case.affine[:, [2, 1, 0, 3]]), folder / f"{case.name}_{name}.nii.gz")

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(one, cohort))


def compare(folder, spacing):
    kernels.set_threads(CORES)
    cohort = jobs.prepare(
        data.cohort(CASES), folder / "out", intensity="abdomen_soft_tissue", spacing=spacing, progress=False
    )
    at = f"at {cohort.recipe['spacing']} mm"
    ours = call(lambda: jobs.export(cohort.path, folder / "nifti", progress=False))
    row(f"NIfTI export of {CASES} cases {at}", ours, {"nibabel": call(lambda: nibabel_export(cohort, folder))}, 3)

    def timed(patch):
        return call(lambda: all(patch(n) is not None for n in range(PATCHES)))

    kernels.set_threads(1)
    dataset, work = jobs.PatchDataset(cohort, size=SIZE), f"{PATCHES} patches of 96³ {at}, one core"
    ours, (loader, bare) = timed(dataset.__getitem__), nnunet_patches(cohort, folder / "b2nd")
    row(work, ours, {"MONAI PersistentDataset": timed(monai_patches(folder / "nifti", folder / "cache"))}, 2)
    row(work, ours, {"slicing nnU-Net's Blosc2 files": timed(bare)})
    row(f"{work}, in batches", timed(batched(dataset)), theirs := {"nnU-Net's loader": timed(loader)}, 2)
    row(f"{work}, in batches, none kept", timed(batched(jobs.PatchDataset(cohort, size=SIZE, memory_limit=0))), theirs)
    theirs = {"MONAI `RandAffined`, cases in memory": timed(monai_turned(cohort))}
    for kept, limit, target in (("", None, 5), (", none kept", 0, None)):
        turned = jobs.PatchDataset(cohort, size=SIZE, rotate=DEGREES, scale=SCALE, memory_limit=limit)
        row(f"{work}, turned and scaled{kept}", timed(turned.__getitem__), theirs, target)


def run():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for spacing in (None, 1.5):
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), spacing)
    kernels.set_threads(CORES)
