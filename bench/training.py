"""Random patches and NIfTI export, from one prepared cohort. Files are in the page cache for everyone."""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from ctprep import jobs
from monai import data as monai_data
from monai import transforms
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor, comp_blosc2_params
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from . import data
from .measure import CORES, call, row

CASES, PATCHES, SIZE = 8, 48, (96, 96, 96)


def monai_patches(exported, cache):
    """Loading is cached; the crop is the cheapest that MONAI has, with no foreground sampling."""
    keys = ("image", "label")
    files = [{"image": path, "label": exported / "labels" / path.name} for path in sorted(exported.glob("images/*"))]
    load = transforms.LoadImaged(keys, ensure_channel_first=True, dtype=None)
    dataset = monai_data.PersistentDataset(
        files, transforms.Compose([load, transforms.RandSpatialCropd(keys, SIZE)]), cache
    )
    return lambda n: dataset[n % CASES]


def nnunet_patches(cohort, folder):
    """Saved by nnU-Net with its own chunks for this patch size, and read as its loader reads them, unaugmented."""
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

    return patch


def nibabel_export(cohort, folder):
    def one(case):
        for name, array in (("image", case.image), ("labels", case.labels)):
            nib.save(nib.Nifti1Image(array[:].T, case.affine[:, [2, 1, 0, 3]]), folder / f"{case.name}_{name}.nii.gz")

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(one, cohort))


def run():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cohort = jobs.prepare(data.cohort(CASES), folder / "out", task="abdomen", spacing=1.5, progress=False)
        ours = call(lambda: jobs.export(cohort.path, folder / "nifti", progress=False))
        row(f"NIfTI export, {CASES} cases", ours, {"nibabel": call(lambda: nibabel_export(cohort, folder))}, 3)

        def timed(patch):
            return call(lambda: all(patch(n) is not None for n in range(PATCHES)))

        ours, work = timed(jobs.PatchDataset(cohort, size=SIZE).__getitem__), f"{PATCHES} patches of 96³ on one core"
        row(work, ours, {"MONAI PersistentDataset": timed(monai_patches(folder / "nifti", folder / "cache"))}, 2)
        row(work, ours, {"nnU-Net Blosc2": timed(nnunet_patches(cohort, folder / "b2nd"))}, 1)
