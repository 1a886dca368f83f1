"""Full-size benchmark cases, built once from the real scans and masks and kept outside the project."""

import os
import shutil
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

SHARED = Path(os.environ.get("CTPREP_DATA", Path(__file__).parents[2] / "shared" / "data"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ctprep-bench"

# Name: the DICOM series, its acquisition if it has several, and the case that lends its liver and vessels.
SCANS = {
    "liver": ("hcc_006_liver/103_liver_3_phase", None, "305"),
    "chest": ("cmb_crc_chest", None, "255"),
    "arterial": ("hcc_011_three_phases", "1", "175"),
    "delayed": ("hcc_011_three_phases", "3", "375"),
}


def dicom(name):
    """The folder of a shared study, or of one series in it."""
    study = name.partition("/")[0]
    if not (CACHE / "dicom" / study).exists():
        with tarfile.open(SHARED / "dicom" / f"{study}.tar.xz") as archive:
            archive.extractall(CACHE / "dicom", filter="data")
    return CACHE / "dicom" / name


def acquisitions(series, split=True):
    """The files of each acquisition of a series, from foot to head. Unless `split`, they are all under None."""
    found = defaultdict(list)
    reader = sitk.ImageFileReader()
    for file in dicom(series).rglob("*.dcm"):
        reader.SetFileName(str(file))
        reader.ReadImageInformation()
        found[reader.GetMetaData("0020|0012").strip() if split else None].append((reader.GetOrigin()[2], str(file)))
    return {key: [file for _, file in sorted(files)] for key, files in found.items()}


def series_files(name):
    series, acquisition, _ = SCANS[name]
    return acquisitions(series, split=acquisition is not None)[acquisition]


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def labels_for(hu, donor):
    """Seven classes: a real liver with its vessels and tumours, and bones, lungs and organs found in the scan."""

    def fitted(path, value=1):
        mask = read(SHARED / "masks" / path) == value
        return mask[np.ix_(*(np.arange(n) * m // n for n, m in zip(hu.shape, mask.shape, strict=True)))][:, ::-1, ::-1]

    def large(mask, voxels):
        pieces, _ = ndimage.label(mask)
        return mask & (np.bincount(pieces.ravel()) >= voxels)[pieces]

    smooth = ndimage.gaussian_filter(hu.astype(np.float32), (0.7, 2, 2))
    body = ndimage.binary_fill_holes(large(smooth > -500, 10**6), np.ones((1, 3, 3)))
    bone = large(body & (smooth > 200), 500)
    liver = fitted(f"msd_liver_vessel/{donor}/liver.nii.gz")
    parts = [
        large(ndimage.binary_opening(body & (smooth > 90), np.ones((1, 5, 5))), 5000),
        large(body & (smooth < -600), 5000),
        bone & (np.arange(hu.shape[2]) < hu.shape[2] // 2),
        bone & (np.arange(hu.shape[2]) >= hu.shape[2] // 2),
        liver,
        fitted(f"msd_liver_vessel/{donor}/vessel.nii.gz"),
        fitted("msd_vessel_tumour/hepaticvessel_001.nii.gz", 2),
    ]
    labels = np.zeros(hu.shape, np.uint8)
    for value, part in enumerate(parts, 1):
        labels[part] = value
    return labels


def case(name):
    """The paths of a scan's image and labels."""
    image_path, labels_path = (CACHE / "cases" / f"{name}{ending}.nii.gz" for ending in ("", "_labels"))
    if not labels_path.exists():
        image_path.parent.mkdir(parents=True, exist_ok=True)
        image = sitk.ReadImage(series_files(name), sitk.sitkInt16)
        labels = sitk.GetImageFromArray(labels_for(sitk.GetArrayFromImage(image), SCANS[name][2]))
        labels.CopyInformation(image)
        sitk.WriteImage(image, image_path)
        sitk.WriteImage(labels, labels_path)
    return image_path, labels_path


def cohort(count):
    """A Decathlon folder of `count` cases: copies of the scans in turn."""
    folder = CACHE / f"cohort-{count}"
    for number in range(count):
        for role, source in zip(("imagesTr", "labelsTr"), case(list(SCANS)[number % len(SCANS)]), strict=True):
            (folder / role).mkdir(parents=True, exist_ok=True)
            if not (target := folder / role / f"case_{number:03}.nii.gz").exists():
                shutil.copy(source, target)
    return folder
